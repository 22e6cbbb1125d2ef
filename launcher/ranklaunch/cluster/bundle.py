"""Our own code as one archive, since other nodes have only Ray and the ranks' Python."""

import functools
import io
import zipfile
from pathlib import Path

import ranklaunch
import ranklaunch_worker

_SHARED_MODULES = ("__init__", "background", "errors", "files", "layouts", "text")
_FOR_NODES = (*_SHARED_MODULES, "agent/**/*", "wire/*", "cluster/ray_host", "cluster/__init__")


@functools.cache
def code_archive() -> bytes:
    """`code/` is for actors. `lib/` goes on the ranks' path, and holds the worker package alone."""
    launcher, worker = Path(ranklaunch.__file__).parent, Path(ranklaunch_worker.__file__).parent
    for_nodes = (file for pattern in _FOR_NODES for file in launcher.glob(f"{pattern}.py"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in for_nodes:
            archive.write(file, f"code/ranklaunch/{file.relative_to(launcher)}")
        archive.write(launcher / "cluster" / "ray_node.py", "code/ray_node.py")
        for file in worker.rglob("*.py"):
            archive.write(file, f"lib/ranklaunch_worker/{file.relative_to(worker)}")
        archive.write(worker / "hook" / "site_entry.py", "lib/sitecustomize.py")
    return buffer.getvalue()


def unpack_code(folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(code_archive())).extractall(folder)
