"""A RayJob on Kubernetes: applied with kubectl, and followed through its Ray Jobs address."""

from __future__ import annotations

import atexit
import base64
import contextlib
import functools
import json
import os
import re
import subprocess
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store import workdir
from ranklaunch.store.objects import Location
from ranklaunch.store.runs import submitted_root
from ranklaunch.submit import kuberay_manifest as manifest
from ranklaunch.submit import package
from ranklaunch.submit.order import Order
from ranklaunch.submit.ray_api import JobsApi, Unreachable
from ranklaunch.submit.ray_jobs import RayRun
from ranklaunch.submit.tools import ToolFailed, run_tool

SECRET_LIMIT = 1000 << 10  # Kubernetes allows 1 MiB
_BEFORE_THE_CLUSTER = (None, "", "Initializing", "Waiting", "Retrying", "Suspending", "Suspended")
_APPLY = ("apply", "--server-side", "--filename=-")  # client-side would copy the package into an annotation


class KubeRaySubmission:
    def __init__(self, order: Order, nodes: int) -> None:
        self._order = order
        self._manifest = manifest.ray_job(order.spec, nodes, order.run_id, order.secrets)
        self._workdir = package.packed_workdir(order, workdir.SHIPPING_LIMIT)
        self._workdir_url = None
        self._archive = package.package(order, self._workdir)
        if len(self._archive) > SECRET_LIMIT:
            if not (order.spec.storage or "").startswith(("s3://", "obs://")):
                raise InputError(
                    f"the job's code is {len(self._archive) >> 10:,} KiB packed, and a Kubernetes Secret "
                    f"holds {SECRET_LIMIT >> 10:,}. Give `storage` a bucket to carry it, or list more in "
                    ".launchignore."
                )
            self._workdir_url = f"{order.mirror}/{package.WORKDIR_FILE}"
            self._archive = package.package(order, workdir_url=self._workdir_url)

    def request(self) -> str:
        return yaml.safe_dump(self._manifest, sort_keys=False).rstrip()

    def send(self) -> KubeRayRun:
        order, name = self._order, self._manifest["metadata"]["name"]
        with contextlib.ExitStack() as undo:
            try:
                namespace = order.spec.kubernetes.namespace or _current_namespace()
                run = KubeRayRun(f"k8s://{namespace}/{order.run_id}", submitted_root() / order.run_id)
                undo.enter_context(order.remembered_in(run))
                self._upload_workdir()
                owner = run.kubectl(*_APPLY, "--output=jsonpath={.metadata.uid}", text=self.request())
                try:
                    secret = manifest.companion_secret(
                        order.spec, name, self._archive, order.secrets, owner.strip()
                    )
                    run.kubectl(*_APPLY, text=json.dumps(secret))
                except BaseException:
                    run.kubectl("delete", "rayjob", name)
                    raise
            except ToolFailed as error:
                remedy = "Check kubectl's context, your rights there, and that KubeRay is installed."
                raise LaunchError(f"Kubernetes refused the job: {error}. {remedy}") from None
        return run

    def _upload_workdir(self) -> None:
        if self._workdir_url:
            location = Location(self._workdir_url, os.environ | self._order.spec.env)
            with location.explained("write to"):
                location.fs.pipe_file(location.path, self._workdir)


class _ForwardedApi(JobsApi):
    """The head's service has no address outside the cluster, so kubectl forwards a local port to it."""

    def __init__(self, namespace: str, cluster: str, token: str) -> None:
        self._command = [
            "kubectl",
            f"--namespace={namespace}",
            "port-forward",
            f"service/{cluster}-head-svc",
            ":8265",
        ]
        self._forwarder: subprocess.Popen[str] | None = None
        atexit.register(self._close)
        super().__init__(self._forward(), token)

    def reconnect(self) -> None:
        self.address = self._forward()

    def _forward(self) -> str:
        self._close()
        self._forwarder = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert self._forwarder.stdout is not None
        said = self._forwarder.stdout.readline()
        if not (local := re.search(r"Forwarding from (\S+)", said)):
            raise Unreachable(f"cannot reach the job's Ray head: {said.strip()}. Is its cluster still there?")
        threading.Thread(target=self._forwarder.stdout.read, daemon=True).start()  # or it blocks on its log
        return f"http://{local[1]}"

    def _close(self) -> None:
        if self._forwarder:
            self._forwarder.kill()
            self._forwarder.wait()


class KubeRayRun(RayRun):
    def kubectl(self, *words: str, text: str = "") -> str:
        return run_tool(["kubectl", f"--namespace={self._namespace}", *words], text)

    @functools.cached_property
    def api(self) -> JobsApi:
        cluster = self._ray_job().get("rayClusterName")
        try:
            token = self.kubectl("get", "secret", str(cluster), "--output=jsonpath={.data.auth_token}")
        except ToolFailed as error:
            remedy = "With `storage`, a run stays readable after its cluster has gone."
            raise Unreachable(f"cannot reach the job's Ray cluster: {error}. {remedy}") from None
        return _ForwardedApi(self._namespace, str(cluster), base64.b64decode(token).decode())

    def copy_into(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        status = super().copy_into(folder, wanted)
        if status["state"] == "lost":
            with contextlib.suppress(Unreachable):
                if self._ray_job().get("jobDeploymentStatus") in (*_BEFORE_THE_CLUSTER, "Running"):
                    vars(self).pop("api", None)  # a new cluster follows
                    return status | {"state": "pending"}
        return status

    def request(self, kind: str, text: str = "") -> str:
        if kind == "stop" and self._ray_job().get("jobDeploymentStatus") in _BEFORE_THE_CLUSTER:
            self.kubectl("delete", "rayjob", manifest.object_name(self.run_id))
            self.remember(withdrawn=True)
            return kind
        return super().request(kind, text)

    def _copy_from_head(self, folder: Path, wanted: Collection[str]) -> dict[str, Any]:
        if self.remembered().get("withdrawn"):
            return self.without_driver("stopped")
        if "api" not in vars(self):
            status = self._ray_job()
            if status.get("jobDeploymentStatus") in _BEFORE_THE_CLUSTER:
                return self.without_driver("pending")
            if status["jobDeploymentStatus"] in ("Failed", "ValidationFailed") and not status.get(
                "jobStatus"
            ):
                return self.without_driver("failed", status.get("message", ""))
        return super()._copy_from_head(folder, wanted)

    @property
    def _namespace(self) -> str:
        return self.handle.split("/")[2]

    def _ray_job(self) -> dict[str, Any]:
        try:
            found = self.kubectl("get", "rayjob", manifest.object_name(self.run_id), "--output=json")
        except ToolFailed as error:
            raise Unreachable(f"cannot find the RayJob: {error}. Check kubectl's context.") from None
        status: dict[str, Any] = json.loads(found).get("status", {})
        return status


def open_handle(handle: str, folder: Path | None) -> KubeRayRun:
    if not re.fullmatch(r"k8s://[a-z0-9-]+/[\w.-]+", handle, re.A):
        raise InputError(f"{handle} is no handle. It is k8s://NAMESPACE/RUN_ID.")
    return KubeRayRun(handle, folder)


def _current_namespace() -> str:
    return (
        run_tool(["kubectl", "config", "view", "--minify", "--output=jsonpath={..namespace}"]).strip()
        or "default"
    )
