"""A job on a Ray cluster, reached through its Jobs address alone."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec.secrets import Secrets, secrets_named_in
from ranklaunch.store import copies
from ranklaunch.store.runs import submitted_root
from ranklaunch.submit import excerpts, frames, package
from ranklaunch.submit.copied import CopiedRun
from ranklaunch.submit.mirrored import copy_from_mirror
from ranklaunch.submit.order import Order
from ranklaunch.submit.ray_api import LIVE_JOB_STATES, JobsApi, Unreachable

UPLOAD_LIMIT = 95 << 20  # the dashboard takes 100 MiB in one request
DOWNLOAD_LIMIT = 1 << 30
_QUESTION_SECONDS = 300
_SECONDS_TO_TIDY_UP = 60


def job_request(job_id: str, archive: bytes, action: str, variables: Mapping[str, str]) -> dict[str, Any]:
    runtime_env = {"working_dir": f"gcs://{package.package_name(archive)}", "env_vars": dict(variables)}
    return {"submission_id": job_id, "entrypoint": f"exec python3 . {action}", "runtime_env": runtime_env}


def time_to_stop(stop_seconds: float) -> dict[str, str]:
    """Or Ray's own `job stop` would kill the driver after 3 s, before the checkpoint."""
    return {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(stop_seconds) + _SECONDS_TO_TIDY_UP)}


def ask(
    api: JobsApi, archive: bytes, question: dict[str, Any], env: Mapping[str, str]
) -> tuple[dict[str, Any], bytes]:
    while True:
        before = api.reattachments
        try:
            return _ask_once(api, archive, question, env)
        except LaunchError as error:
            # A head that has come back empty has lost the question, or its code.
            if isinstance(error, Unreachable) or api.reattachments == before:
                raise


def _ask_once(
    api: JobsApi, archive: bytes, question: dict[str, Any], env: Mapping[str, str]
) -> tuple[dict[str, Any], bytes]:
    job_id = frames.QUESTION_PREFIX + secrets.token_hex(8)
    api.upload(package.package_name(archive), archive)
    api.submit(
        job_request(job_id, archive, "answer", {**env, frames.QUESTION_VARIABLE: frames.encode(question)})
    )
    deadline = time.monotonic() + _QUESTION_SECONDS
    while (job := api.job(job_id)) and job["status"] in LIVE_JOB_STATES:
        if time.monotonic() > deadline:
            api.stop(job_id)
            raise LaunchError(f"the head gave no answer in {_QUESTION_SECONDS} s. Check its load.")
        time.sleep(0.2)
    answer = frames.answer_in(api.log(job_id)) if job else None
    api.delete_later(job_id)
    if answer is None:
        said = ((job or {}).get("message") or "it vanished").strip().rpartition("\n")[2]
        raise LaunchError(f"a short job on the head failed: {said}. It needs python3 on its PATH.")
    for expired in answer[0]["expired"]:
        api.delete(expired)
    if problem := answer[0].get("problem"):
        raise (InputError if answer[0]["exit_code"] == 2 else LaunchError)(f"on the head: {problem}")
    return answer


class RayJobsSubmission:
    def __init__(self, order: Order, address: str) -> None:
        if not re.fullmatch(r"https?://[^/\s@]+(/\S*)?", address):
            raise InputError(f"--to {address}: expected http://HEAD:8265, slurm or k8s.")
        self._order, self._api = order, JobsApi(address)
        self._archive = package.package(order, package.packed_workdir(order, UPLOAD_LIMIT))

    def request(self) -> str:
        hidden = Secrets.of(self._order.spec).hide_variables(self._order.secrets)
        return json.dumps(self._request(hidden), indent=2)

    def send(self) -> RayRun:
        order = self._order
        self._api.check()
        ask(self._api, self._archive, {"about": "readiness"}, order.secrets)
        run = RayRun(f"{self._api.address}/{order.run_id}", submitted_root() / order.run_id, self._api)
        with order.remembered_in(run):
            self._api.submit(self._request(order.secrets))
        if order.spec.storage and order.spec.node_losses:
            run.send_again = self._send_again
        return run

    def _send_again(self) -> None:
        self._api.upload(package.package_name(self._archive), self._archive)
        self._api.submit(self._request(self._order.secrets))

    def _request(self, variables: Mapping[str, str]) -> dict[str, Any]:
        variables = {**variables, **time_to_stop(self._order.spec.timeouts.stop)}
        return job_request(self._order.run_id, self._archive, "run", variables)


class RayRun(CopiedRun):
    # To a head that has come back empty. Nothing of ours outlives a head, but for the program that submitted.
    send_again: Callable[[], None] | None = None

    def __init__(self, handle: str, folder: Path | None, api: JobsApi | None = None) -> None:
        super().__init__(handle, folder)
        self._given_api = api

    @functools.cached_property
    def api(self) -> JobsApi:
        return self._given_api or JobsApi(self.handle.rpartition("/")[0])

    def copy_into(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        try:
            return self._copy_from_head(folder, wanted)
        except Unreachable:
            # A cluster may be gone for good; then the mirror is all there is.
            if not (mirror := self.remembered().get("mirror")):
                raise
            return copy_from_mirror(mirror, folder, wanted)

    def request(self, kind: str, text: str = "") -> str:
        name = self._ask({"about": "request", "kind": kind, "text": text})[0]["name"]
        if name is None and kind == "stop":
            self.api.stop(self.run_id)  # its driver has not begun
        return str(name)

    def without_driver(
        self, state: str, message: str = "", known: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        """Only the driver makes the folder on the head that `resubmit` goes on from."""
        return super().without_driver(state, message, known) | {"resumable": False}

    def resubmit(self, overrides: Sequence[str], start_over: bool) -> None:
        if not (status := self.status()).get("resumable", True):
            if status["state"] == "pending":
                raise InputError("the job is waiting to start, and needs no resuming. See `launch status`.")
            raise InputError("the job never started, so there is nothing to resume. Submit it again.")
        needed = secrets_named_in(self.spec_file.read_text())
        variables = {name: os.environ[name] for name in needed if name in os.environ}
        question = {
            "about": "resuming",
            "id": self.run_id,
            "overrides": list(overrides),
            "start_over": start_over,
        }
        stop_seconds = ask(self.api, self._code, question, variables)[0]["stop_seconds"]
        before = self.status()["heartbeat"]
        job_id = f"{self.run_id}-resumed-{secrets.token_hex(2)}"
        variables |= time_to_stop(stop_seconds) | {frames.QUESTION_VARIABLE: frames.encode(question)}
        self.api.submit(job_request(job_id, self._code, "resume", variables))
        while True:  # until the folder shows it, so that no later command sees the old outcome
            job = self.api.job(job_id) or {"status": "FAILED", "message": "Ray no longer knows it"}
            self.forget_status()
            if self.status()["heartbeat"] != before:
                return
            if job["status"] not in LIVE_JOB_STATES:
                raise LaunchError(f"the run was not resumed: {job['message']}")

    @functools.cached_property
    def _code(self) -> bytes:
        return package.package()

    def _ask(self, question: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        return ask(self.api, self._code, question | {"id": self.run_id}, {})

    def _copy_from_head(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        job = self.api.job(self.run_id)  # before the folder, which a job that has ended will not make later
        if job is None and self.send_again:
            self.send_again()
            job = self.api.job(self.run_id)
        while True:
            excerpt, payload = self._ask(
                {"about": "files", "wanted": list(wanted), "have": copies.held(folder, wanted)}
            )
            if "status" not in excerpt:
                return self._before_start(job)
            status: dict[str, Any] = excerpt["status"]
            if excerpt["left"] > DOWNLOAD_LIMIT:
                if status.get("mirror"):
                    return copy_from_mirror(status["mirror"], folder, wanted)
                raise LaunchError(
                    f"that is more than the {DOWNLOAD_LIMIT >> 30} GiB that are sent through the Jobs "
                    f"address. Give the job a `storage`, or copy {status['path']} from the head."
                )
            excerpts.apply(folder, excerpt, payload)
            if not excerpt["left"]:
                is_coming = status["state"] == "lost" and job and job["status"] in LIVE_JOB_STATES
                return status | {"state": "pending"} if is_coming else status

    def _before_start(self, job: Mapping[str, Any] | None) -> dict[str, Any]:
        if job is None:
            raise InputError(f"the cluster knows no run {self.run_id}. Check the handle, or see `launch ls`.")
        if job["status"] in LIVE_JOB_STATES:
            return self.without_driver("pending")
        return self.without_driver("stopped" if job["status"] == "STOPPED" else "failed", job["message"])


def open_handle(handle: str, folder: Path | None) -> RayRun:
    if not re.fullmatch(r"https?://[^/\s]+(/\S*)?/[\w.-]+", handle, re.A):
        raise InputError(f"{handle} is no handle. It is the Jobs address, a slash and the run's id.")
    return RayRun(handle, folder)
