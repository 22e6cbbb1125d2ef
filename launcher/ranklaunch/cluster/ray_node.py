"""Starts one node of a private Ray, without the parts that no job of ours uses.

`ray start` also brings up a client server and two agents, and waits for them: half of its time. It has no
switch for them, so this script uses Ray's own Node class. Where that does not fit, it runs `ray start`.
"""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

_OBJECT_STORE_BYTES = 400 << 20  # only chunks in transit live there
_AGENT_OPTIONS = ("--dashboard_agent_command", "--runtime_env_agent_command")
_NOT_IN_USE = -1
_IDLE = "sh -c cat"  # a raylet insists on agents; this one waits for its input to end with the raylet


def _start_lean(head: str, address: str, folder: str, offer: dict[str, Any]) -> str:
    from ray import _raylet as raylet
    from ray._private import node, parameter, services

    persist_port, start_process = raylet.persist_port, services.start_ray_process
    ports = raylet.METRICS_AGENT_PORT_NAME, raylet.METRICS_EXPORT_PORT_NAME
    agent_ports = *ports, raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME, raylet.RUNTIME_ENV_AGENT_PORT_NAME

    class LeanNode(node.Node):  # type: ignore[misc]
        def start_api_server(self, **_: Any) -> None:
            """Without it, nothing asks cloud metadata services where it runs, either."""
            self._webui_url = ""

        def start_raylet(self, *args: Any, **options: Any) -> None:
            for name in agent_ports:  # the raylet waits for its agents to name them
                persist_port(self._session_dir, self._node_id, name, _NOT_IN_USE)
            super().start_raylet(*args, **options)

    def with_idle_agents(command: list[str], *args: Any, **options: Any) -> Any:
        lean = [
            f"{n}={_IDLE}" if (n := word.partition("=")[0]) in _AGENT_OPTIONS else word for word in command
        ]
        return start_process(lean, *args, **options)

    os.environ.update(RAY_enable_pipe_based_agent_to_parent_health_check="1")
    services.start_ray_process = with_idle_agents
    params = parameter.RayParams(
        node_ip_address=address,
        node_name=address,
        gcs_address=head or None,
        gcs_server_port=None if head else 0,  # any free port, so that clusters can share a machine
        min_worker_port=0,
        max_worker_port=0,
        temp_dir=folder,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_log_monitor=False,
        no_monitor=True,
        **offer,
    )
    started = LeanNode(params, head=not head, shutdown_at_exit=False, spawn_reaper=False)
    if head:
        started.check_version_info()
    return str(started.address)


def _start_plainly(head: str, address: str, folder: str, offer: dict[str, Any]) -> str:
    options = [f"--address={head}"] if head else ["--head", "--port=0", "--include-dashboard=false"]
    options += [f"--{name.replace('_', '-')}={json.dumps(value)}" for name, value in offer.items()]
    options += [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen")]
    options += [f"--node-ip-address={address}", f"--temp-dir={folder}", "--disable-usage-stats"]
    options += [f"--object-store-memory={_OBJECT_STORE_BYTES}"]
    subprocess.run([sys.executable, "-m", "ray.scripts.scripts", "start", *options], check=True)
    return head or Path(folder, "ray_current_cluster").read_text().strip()


if __name__ == "__main__":
    try:
        own_address = _start_lean(**json.loads(sys.argv[1]))
    except (ImportError, AttributeError, TypeError):
        traceback.print_exc()
        own_address = _start_plainly(**json.loads(sys.argv[1]))
    Path(sys.argv[2]).write_text(own_address)
