"""The bytes of a run folder that a copy lacks: cut out on the head, and applied on the user's machine."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.node.files import write_at
from ranklaunch.store import parts
from ranklaunch.store.durable import replace_file
from ranklaunch.store.paths import inside
from ranklaunch.store.run import RunFolder

EXCERPT_BYTES = 32 << 20


def cut(run: RunFolder, wanted: Collection[str], have: Mapping[str, int]) -> tuple[dict[str, Any], bytes]:
    status = run.status()  # first, so that the logs of a run that has ended are complete
    records = {name: parts.record_file(run.path, name).read_text("utf-8") for name in parts.RECORDS}
    sizes = parts.sizes(run.path, wanted)
    gone = [name for name in have if have[name] > sizes.get(name, -1)]
    pieces, payload, left = [], io.BytesIO(), 0
    for name in parts.in_order(sizes):
        offset = 0 if name in gone else have.get(name, 0)
        room = EXCERPT_BYTES - payload.tell()
        left += max(0, sizes[name] - offset - room)
        if room and (offset < sizes[name] or name not in have or name in gone):
            with contextlib.suppress(FileNotFoundError), open(run.path / name, "rb") as file:
                file.seek(offset)
                pieces.append((name, offset, payload.write(file.read(min(room, sizes[name] - offset)))))
    return {
        "status": status,
        "records": records,
        "gone": gone,
        "pieces": pieces,
        "left": left,
    }, payload.getvalue()


def apply(folder: Path, excerpt: Mapping[str, Any], payload: bytes) -> None:
    for name in excerpt["gone"]:
        path = folder / inside(name)
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()  # a pruned checkpoint's
    data = io.BytesIO(payload)
    for name, offset, size in excerpt["pieces"]:
        write_at(folder / inside(name), offset, data.read(size))
    for name in parts.RECORDS:
        replace_file(folder / name, excerpt["records"][name], sync=False)
