"""The bytes of a run folder that a copy lacks: cut out on the head, and applied on the user's machine."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ranklaunch.files import write_at
from ranklaunch.store import copies, parts
from ranklaunch.store.paths import inside
from ranklaunch.store.run import RunFolder

EXCERPT_BYTES = 32 << 20


def cut(run: RunFolder, wanted: Collection[str], have: copies.Listing) -> tuple[dict[str, Any], bytes]:
    status = run.status()  # first, so that the logs of a run that has ended are complete
    records = {name: data.decode() for name, data in parts.records(run.path).items()}
    files = copies.listing(run.path, wanted)
    offsets = {
        name: size
        for name, (size, version) in have.items()
        if name in files and version == files[name][1] and size <= files[name][0]
    }
    pieces, payload, left = [], io.BytesIO(), 0
    for name in parts.in_order(files):
        offset, size = offsets.get(name, 0), files[name][0]
        room = EXCERPT_BYTES - payload.tell()
        left += max(0, size - offset - room)
        if (room and offset < size) or (not size and name not in offsets):
            with contextlib.suppress(FileNotFoundError), open(run.path / name, "rb") as file:
                file.seek(offset)
                pieces.append((name, offset, payload.write(file.read(min(room, size - offset)))))
    versions = {name: files[name][1] for name, _, _ in pieces}
    now = copies.listing(run.path, wanted) if pieces else {}
    left += sum(name in now and now[name][1] != versions[name] for name in versions)  # replaced meanwhile
    return {
        "status": status,
        "records": records,
        "gone": [name for name in have if name not in offsets],
        "pieces": pieces,
        "versions": versions,
        "left": left,
    }, payload.getvalue()


def apply(folder: Path, excerpt: Mapping[str, Any], payload: bytes) -> None:
    copies.remove(folder, excerpt["gone"])
    data = io.BytesIO(payload)
    for name, offset, size in excerpt["pieces"]:
        write_at(folder / inside(name), offset, data.read(size))
    copies.note_versions(folder, excerpt["versions"])
    copies.write_records(folder, {name: text.encode() for name, text in excerpt["records"].items()})
