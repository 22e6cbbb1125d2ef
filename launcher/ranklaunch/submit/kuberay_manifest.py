"""The RayJob, and the Secret that carries its code and its secret variables."""

from __future__ import annotations

import base64
import importlib.metadata
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import yaml

from ranklaunch.errors import InputError
from ranklaunch.plan.binding import wants_table
from ranklaunch.spec.model import JobSpec
from ranklaunch.submit.ray_jobs import time_to_stop

LONGEST_NAME = 40  # KubeRay allows 47, but then shortens the names that it derives for the token and service
_MOUNT = "/ranklaunch"
_PACKAGE = "package.zip"
_QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.A)


def object_name(run_id: str) -> str:
    """The end of the id stays, since that is what makes it unique."""
    return "rl-" + re.sub(r"[^a-z0-9]+", "-", run_id.lower())[3 - LONGEST_NAME :].strip("-")


def ray_job(spec: JobSpec, nodes: int, run_id: str, secret_names: Iterable[str]) -> dict[str, Any]:
    settings, name = spec.kubernetes, object_name(run_id)
    if settings.image is None:
        raise InputError(
            "kubernetes.image is missing. Name an image with Ray, MindSpore and ranklaunch's dependencies."
        )
    if spec.resources.device == "auto":
        raise InputError(
            "resources.device is auto, but pods must ask for their cards. Set it to ascend, gpu or cpu."
        )
    head = _container("head", settings.image, {"cpu": "2", "memory": "8Gi"})
    head["env"] = [
        {"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in secret_names
    ]
    head["volumeMounts"] = [{"name": "package", "mountPath": _MOUNT, "readOnly": True}]
    volume = {
        "name": "package",
        "secret": {"secretName": name, "items": [{"key": _PACKAGE, "path": _PACKAGE}]},
    }
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": _metadata(spec, name),
        "spec": {
            "jobId": run_id,
            "entrypoint": f"exec python3 {_MOUNT}/{_PACKAGE} run-when-nodes-come",
            "runtimeEnvYAML": yaml.safe_dump({"env_vars": time_to_stop(spec.timeouts.stop)}),
            "submissionMode": "HTTPMode",
            # The run goes on in a new cluster, from its mirror.
            **({"backoffLimit": spec.node_losses} if spec.storage and spec.node_losses else {}),
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": math.ceil(settings.keep_for),
            "rayClusterSpec": {
                "rayVersion": importlib.metadata.version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": {
                    "rayStartParams": {"num-cpus": "0"},  # it holds the driver and no rank
                    "template": {"spec": {"containers": [head], "volumes": [volume]}},
                },
                "workerGroupSpecs": [_workers(spec, nodes, settings.image)],
            },
        },
    }


def companion_secret(
    spec: JobSpec, name: str, archive: bytes, secrets: dict[str, str], owner: str
) -> dict[str, Any]:
    metadata = _metadata(spec, name)
    if owner:  # so that it goes when the job does
        metadata["ownerReferences"] = [
            {"apiVersion": "ray.io/v1", "kind": "RayJob", "name": name, "uid": owner}
        ]
    data = {_PACKAGE: archive} | {key: value.encode() for key, value in secrets.items()}
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": encoded}


def _workers(spec: JobSpec, nodes: int, image: str) -> dict[str, Any]:
    resources, settings = spec.resources, spec.kubernetes
    ranks = resources.ranks_on_each_node
    wanted = {"cpu": str(math.ceil((resources.cpus_per_rank or 1) * ranks))}
    start = {"num-cpus": wanted["cpu"]}
    if settings.memory:
        if not _QUANTITY.fullmatch(settings.memory):
            raise InputError(
                f"kubernetes.memory: Kubernetes cannot read {settings.memory!r}. Write it as 200Gi or 200G."
            )
        wanted["memory"] = settings.memory
    if resources.device != "cpu" and settings.card_resource and "/" not in settings.card_resource:
        # The RayJob would be accepted, and then wait for pods that are not.
        raise InputError(
            f"kubernetes.card_resource: {settings.card_resource!r} lacks its vendor's domain. "
            "Write it as nvidia.com/gpu or huawei.com/npu."
        )
    if resources.device == "ascend":
        wanted[settings.card_resource or "huawei.com/Ascend910"] = str(ranks)
        start["resources"] = json.dumps(
            json.dumps({"NPU": ranks})
        )  # KubeRay maps no Ascend resource to Ray's
    elif resources.device == "gpu":
        wanted[settings.card_resource or "nvidia.com/gpu"] = str(ranks)
        start["num-gpus"] = str(ranks)
    container = _container("ranks", image, wanted)
    if not resources.cpus_per_rank:
        del container["resources"]["limits"]["cpu"]  # one core a rank is only a floor
    pod: dict[str, Any] = {"containers": [container]}
    # MindCluster's device plugin rejects a pod that its Volcano has not placed.
    if scheduler := settings.scheduler or (resources.device == "ascend" and "volcano"):
        pod["schedulerName"] = scheduler
    if resources.device == "ascend" and wants_table(spec):
        path = spec.ascend.hccn_conf
        container["volumeMounts"] = [{"name": "hccn", "mountPath": path, "readOnly": True}]
        pod["volumes"] = [{"name": "hccn", "hostPath": {"path": path, "type": "File"}}]
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes)
    return {"groupName": "ranks", **counts, "rayStartParams": start, "template": {"spec": pod}}


def _container(name: str, image: str, wanted: dict[str, str]) -> dict[str, Any]:
    return {"name": name, "image": image, "resources": {"requests": dict(wanted), "limits": dict(wanted)}}


def _metadata(spec: JobSpec, name: str) -> dict[str, Any]:
    return {"name": name} | ({"namespace": spec.kubernetes.namespace} if spec.kubernetes.namespace else {})
