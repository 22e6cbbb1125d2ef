"""What the environment tells about the platform on which `launch` itself was started."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ranklaunch.errors import InputError
from ranklaunch.plan import hosts

MODELARTS_TABLE_NAME = "jobstart_hccl.json"
_RANK_AND_SIZE = (("RANK_ID", "RANK_SIZE"), ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
_JOIN_PORT = 19876  # below the ports at which ranks meet


class Peers(NamedTuple):
    """The nodes on each of which a platform has started the same command."""

    names: list[str]
    own: int
    port: int
    key: bytes
    has_token: bool  # else the key is no secret, and only keeps jobs apart


def peers(env: Mapping[str, str]) -> Peers | None:
    """None on a single node."""
    is_general = bool(env.get("LAUNCH_NODES"))
    listed, index = (
        ("LAUNCH_NODES", "LAUNCH_NODE_RANK") if is_general else ("VC_WORKER_HOSTS", "VC_TASK_INDEX")
    )
    if not env.get(listed) or len(names := hosts.of_list(env[listed], listed).names) < 2:
        return None
    own, token = env.get(index, "").strip(), env.get("LAUNCH_JOIN_TOKEN", "")
    port = env.get("LAUNCH_JOIN_PORT") or str(_JOIN_PORT)
    if not own.isdecimal() or int(own[:9]) >= len(names):
        raise InputError(
            f"{listed} names {len(names)} nodes, so {index} must be this node's place among them, from 0. "
            "To run on this node alone, add --address local."
        )
    if not port.isdecimal() or not 0 < int(port[:9]) < 1 << 16:
        raise InputError("LAUNCH_JOIN_PORT is no port. Give a number from 1 to 65535.")
    if is_general and not token:
        raise InputError("LAUNCH_NODES needs LAUNCH_JOIN_TOKEN. Give all nodes the same random text in it.")
    key = token or f"{env.get('MA_VJ_NAME')} {names}"
    return Peers(names, int(own), int(port), key.encode(errors="surrogateescape"), bool(token))


def refuse_other_systems(system: str) -> None:
    """`system` is `sys.platform`. pip installs ranklaunch on macOS and Windows too."""
    if system != "linux":
        name = {"darwin": "macOS", "win32": "Windows"}.get(system, system)
        raise InputError(
            f"this needs Linux, and this machine runs {name}. "
            "Use a Linux server, a container or, on Windows, WSL 2."
        )


def refuse_inside_a_rank(env: Mapping[str, str], ancestors: list[str]) -> None:
    """Every one of the outer launcher's ranks would start a whole job of its own."""
    pairs = list(_RANK_AND_SIZE)
    if {"mpirun", "mpiexec", "orted", "prted", "orterun", "prterun"} & set(ancestors):
        pairs.append(("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
    if env.get("LAUNCH_NODES"):  # its scheduler counts each node as one of its own ranks
        pairs = pairs[:1]
    for rank, size in pairs:
        if rank in env and env.get(size, "").isdecimal() and int(env[size]) > 1:
            raise InputError(
                f"launch was started inside a rank of another launcher ({rank}={env[rank]}, "
                f"{size}={env[size]}), so each of those ranks would start the whole job. Start launch only "
                "once on a node: on ModelArts, from the start command of a custom image, not from the preset "
                "engine's boot file, which runs once for each card. If the variables are only left over, "
                f"run `unset {rank} {size}`."
            )


def platform_table(env: Mapping[str, str]) -> str | None:
    """The rank table (or its folder) that ModelArts wrote. Elsewhere the variable is only a leftover."""
    if not any(name in env for name in ("MA_VJ_NAME", "MA_JOB_DIR", "MA_CURRENT_HOST_IP")):
        return None
    return env.get("RANK_TABLE_FILE_V_1_0") or env.get("RANK_TABLE_FILE") or None
