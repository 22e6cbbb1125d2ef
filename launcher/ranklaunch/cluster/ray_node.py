"""Starts one node of a private Ray, without the parts that no job of ours uses.

`ray start` also brings up a dashboard, a client server and two agents, and waits for them: half of its
time. It has no switch for them, so this script uses Ray's own Node class, which is why Ray's versions are
pinned so narrowly.
"""

from __future__ import annotations

import json
import os
import sys
from typing import Any

from ray._private import services
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import (
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    RUNTIME_ENV_AGENT_PORT_NAME,
    persist_port,
)

_OBJECT_STORE_BYTES = 400 << 20  # only chunks in transit live there
_AGENT_OPTIONS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_AGENT_PORTS = (
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    RUNTIME_ENV_AGENT_PORT_NAME,
)
_NOT_IN_USE = -1
_IDLE = "sh -c cat"  # a raylet insists on agents; this one waits for its input to end with the raylet


class _LeanNode(Node):  # type: ignore[misc]
    def start_api_server(self, **_: Any) -> None:
        """Without it, nothing asks cloud metadata services where it runs, either."""
        self._webui_url = ""

    def start_raylet(self, *args: Any, **options: Any) -> None:
        for name in _AGENT_PORTS:  # the raylet waits for its agents to name them
            persist_port(self._session_dir, self._node_id, name, _NOT_IN_USE)
        super().start_raylet(*args, **options)


def _idle_agents() -> None:
    os.environ.update(RAY_enable_pipe_based_agent_to_parent_health_check="1")
    start_process = services.start_ray_process

    def start(command: list[str], *args: Any, **options: Any) -> Any:
        names = (word.partition("=")[0] for word in command)
        lean = [
            f"{n}={_IDLE}" if n in _AGENT_OPTIONS else word for n, word in zip(names, command, strict=True)
        ]
        return start_process(lean, *args, **options)

    services.start_ray_process = start


def main(order: dict[str, Any]) -> None:
    _idle_agents()
    params = RayParams(
        node_ip_address=order["address"],
        node_name=order["address"],
        gcs_address=order["head"] or None,
        gcs_server_port=None if order["head"] else 0,  # any free port, so that clusters can share a machine
        min_worker_port=0,
        max_worker_port=0,
        temp_dir=order["folder"],
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,
        no_monitor=True,
        **order["offer"],
    )
    node = _LeanNode(params, head=not order["head"], shutdown_at_exit=False, spawn_reaper=False)
    if order["head"]:
        node.check_version_info()
    with open(order["address_file"], "w") as file:
        file.write(node.address)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
