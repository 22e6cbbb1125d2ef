"""Ray's Jobs API, over plain HTTP: a laptop needs no `ray[default]`."""

from __future__ import annotations

import contextlib
import json
import os
import ssl
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import requests

from ranklaunch.errors import LaunchError
from ranklaunch.store.objects import naming_proxy, proxy_for

LIVE_JOB_STATES = ("PENDING", "RUNNING")
REATTACH_SECONDS = 600
_ANSWER_SECONDS = 60
_FIRST_ANSWER_SECONDS = 10
_WATCHED_SECONDS = 10
_GATEWAY_ERRORS = (502, 503, 504)


class Unreachable(LaunchError):
    pass


class JobsApi:
    reattachments = 0

    def __init__(self, address: str, token: str | None = None) -> None:
        self.address = address.rstrip("/")
        self._token = token or _users_token()
        self._has_answered = False
        self._ended: list[tuple[float, str]] = []

    def check(self) -> None:
        code, body = self._call("GET", "/api/version")
        if code != 200 or b"ray_version" not in body:
            message = f"{self.address} is no Ray Jobs address. Give the dashboard's, usually on port 8265."
            raise Unreachable(self._with_route(message))

    def upload(self, name: str, archive: bytes) -> None:
        path = f"/api/packages/gcs/{name}"
        if self._call("GET", path)[0] != 200:  # asking also keeps Ray from evicting it for a while
            self._expect_ok("take the job's files", *self._call("PUT", path, archive))

    def submit(self, request: Mapping[str, Any]) -> None:
        """The request names its id, and Ray refuses an id twice: so sending it again is harmless."""
        code, body = self._call("POST", "/api/jobs/", json.dumps(request).encode())
        if code != 200 and self.job(request["submission_id"]) is None:
            self._expect_ok("take the job", code, body)

    def job(self, job_id: str) -> dict[str, Any] | None:
        code, body = self._call("GET", f"/api/jobs/{job_id}")
        return None if code == 404 else json.loads(self._expect_ok("describe the job", code, body))

    def log(self, job_id: str) -> str:
        answer = self._expect_ok("give the job's log", *self._call("GET", f"/api/jobs/{job_id}/logs"))
        return str(json.loads(answer)["logs"])

    def stop(self, job_id: str) -> None:
        self._call("POST", f"/api/jobs/{job_id}/stop", b"")

    def delete(self, job_id: str) -> None:
        self._call("DELETE", f"/api/jobs/{job_id}")

    def delete_later(self, job_id: str) -> None:
        """Deleted at once, it would come back as failed: Ray watches a job for a moment after its end."""
        self._ended.append((time.monotonic(), job_id))
        while time.monotonic() - self._ended[0][0] > _WATCHED_SECONDS:
            self.delete(self._ended.pop(0)[1])

    def reconnect(self) -> None:
        """Called before each further try. A plain address needs nothing."""

    def _call(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """An address that has answered before is tried again, for a while."""
        lost_at = None
        while True:
            try:
                code, answer = self._call_once(method, path, body)
                break
            except (OSError, ValueError) as error:
                reason = _first_cause(error)
                if not self._has_answered or (lost_at and time.monotonic() - lost_at > REATTACH_SECONDS):
                    raise self._unreachable(reason) from None
                if lost_at is None:
                    lost_at = time.monotonic()
                    message = f"launch: lost the connection to {self.address} ({reason}); reattaching."
                    print(self._with_route(message), file=sys.stderr)
                time.sleep(2)
                self.reconnect()
        if code in (401, 403):
            problem = "refused the token" if self._token else "needs a token"
            message = f"{self.address} {problem}. Put the cluster's own in RAY_AUTH_TOKEN."
            raise LaunchError(self._with_route(message))
        self._has_answered = True
        self.reattachments += lost_at is not None
        return code, answer

    def _call_once(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        with requests.Session() as session:
            session.trust_env = False  # it would take a proxy for plain http too, and a login from .netrc
            response = session.request(
                method,
                self.address + path,
                data=body,
                headers={"Content-Type": "application/json", **token},
                proxies={"https": self._proxy} if self._proxy else {},
                verify=_certificate_authorities(),
                timeout=_ANSWER_SECONDS if self._has_answered else _FIRST_ANSWER_SECONDS,
                allow_redirects=False,  # that would lose the token, and turn a submission into a GET
            )
        if response.status_code in _GATEWAY_ERRORS:
            raise ConnectionError(response.reason)
        if response.is_redirect:
            elsewhere = response.headers["Location"].partition("?")[0]
            raise ConnectionError(f"it redirects to {elsewhere}, which is not followed")
        return response.status_code, response.content

    @property
    def _proxy(self) -> str | None:
        """Only for https, which a proxy tunnels. Over http it would read the token and the job's secrets."""
        return proxy_for(self.address) if self.address.startswith("https://") else None

    def _with_route(self, message: str) -> str:
        return naming_proxy(message, self.address) if self._proxy else message

    def _unreachable(self, reason: object) -> Unreachable:
        remedy = "Check the address, and that the head runs with its dashboard open to this machine."
        if proxy_for(self.address) and not self._proxy:
            remedy += (
                " http_proxy is not used, since it would see the token: if there is no direct route, "
                "give an https:// address, or forward the port with `ssh -L`."
            )
        return Unreachable(self._with_route(f"cannot reach {self.address}: {reason}. {remedy}"))

    def _expect_ok(self, doing: str, code: int, body: bytes) -> bytes:
        if code != 200:
            said = body.decode(errors="replace").strip().rpartition("\n")[2]
            message = f"{self.address} did not {doing} (HTTP {code}): {said}. See the head's dashboard log."
            raise LaunchError(self._with_route(message))
        return body


def _certificate_authorities() -> str | bool:
    """The machine's, which may hold a company's own. requests alone would use only those of certifi."""
    own = ssl.get_default_verify_paths()
    return (own.capath if "SSL_CERT_DIR" in os.environ else None) or own.cafile or own.capath or True


def _first_cause(error: BaseException) -> BaseException:
    """Such as "Connection refused", without the layers that requests puts around it."""
    while type(error).__module__.startswith(("requests", "urllib3")) and error.__context__:
        error = error.__context__
    return error


def _users_token() -> str | None:
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    with contextlib.suppress(OSError):
        return (
            Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token")
            .expanduser()
            .read_text()
            .strip()
        )
    return None
