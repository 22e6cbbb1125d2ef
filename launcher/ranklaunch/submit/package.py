"""The archive that takes our code, and a job, to a Ray head."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

import ranklaunch
import ranklaunch_worker
from ranklaunch.spec.recipes import reads_workdir
from ranklaunch.spec.secrets import without_secrets
from ranklaunch.store import workdir
from ranklaunch.submit.order import Order

ORDER_FILE = "order.json"
WORKDIR_FILE = "workdir.tar"
PRIVATE_FILES = "private.tar"  # the rest of the workdir, such as .env: for the cluster, and never for a store


def package(
    order: Order | None = None, packed_workdir: bytes | None = None, workdir_url: str | None = None
) -> bytes:
    """Equal contents give equal bytes, so a cluster that has the archive need not get it again."""
    files = {"__main__.py": (Path(__file__).parent / "entry.py").read_bytes()}
    for module in (ranklaunch, ranklaunch_worker):
        root = Path(str(module.__file__)).parent
        files |= {str(file.relative_to(root.parent)): file.read_bytes() for file in root.rglob("*.py")}
    if order:
        facts = {"id": order.run_id, "overrides": order.overrides, "workdir_url": workdir_url}
        files[ORDER_FILE] = json.dumps(facts | {"spec": without_secrets(order.spec)}).encode()
    if order and reads_workdir(order.spec):
        private = io.BytesIO()
        workdir.pack(Path(order.spec.workdir), private, is_wanted=workdir.private_files(order.spec))
        files[PRIVATE_FILES] = private.getvalue()
    if packed_workdir:
        files[WORKDIR_FILE] = packed_workdir
    return _zipped(files)


def packed_workdir(order: Order, limit: int) -> bytes | None:
    if not reads_workdir(order.spec):
        return None
    with tempfile.TemporaryFile() as archive:
        workdir.pack_to_share(order.spec, archive, limit)
        archive.seek(0)
        return archive.read()


def package_name(archive: bytes) -> str:
    return f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:32]}.zip"


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name], zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
