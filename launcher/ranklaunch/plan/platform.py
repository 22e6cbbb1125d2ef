"""What the environment tells about the platform on which `launch` itself was started."""

from __future__ import annotations

from collections.abc import Mapping

from ranklaunch.errors import InputError

MODELARTS_TABLE_NAME = "jobstart_hccl.json"
_RANK_AND_SIZE = (("RANK_ID", "RANK_SIZE"), ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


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
    for rank, size in pairs:
        if rank in env and env.get(size, "").isdecimal() and int(env[size]) > 1:
            raise InputError(
                f"launch was started inside a rank of another launcher ({rank}={env[rank]}, "
                f"{size}={env[size]}), so each of those ranks would start the whole job. Start launch only "
                "once: on ModelArts, from the start command of a custom image, not from the preset "
                "engine's boot file, which runs once for each card. If the variables are only left over, "
                f"run `unset {rank} {size}`."
            )


def platform_table(env: Mapping[str, str]) -> str | None:
    """The rank table (or its folder) that ModelArts wrote. Elsewhere the variable is only a leftover."""
    if not any(name in env for name in ("MA_VJ_NAME", "MA_JOB_DIR", "MA_CURRENT_HOST_IP")):
        return None
    return env.get("RANK_TABLE_FILE_V_1_0") or env.get("RANK_TABLE_FILE") or None
