"""One rank's part of a checkpoint, on the driver's disk and not yet committed."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ranklaunch import files
from ranklaunch.driver import transfer
from ranklaunch.errors import LaunchError
from ranklaunch.store import durable, kept
from ranklaunch.store.checkpoints import INDEX, CheckpointStore, StoredFile
from ranklaunch.store.paths import inside
from ranklaunch.wire.messages import AgentPeer


class Shard:
    def __init__(self, folder: Path, rank: int | None, facts: dict[str, object]) -> None:
        """`rank` is None if a checkpoint has only this one. The `facts` go into the manifest."""
        self.folder, self.rank, self.facts = folder, rank, facts
        self.files: list[StoredFile] = []
        self.size = 0

    async def fetch(
        self,
        agent: AgentPeer,
        entries: Sequence[files.FileEntry],
        origin: str | None = None,
        peer: "Shard | None" = None,
    ) -> None:
        """A file that the `peer` has too is only linked."""
        twins = {file.sha256: peer.folder / file.name for file in peer.files} if peer else {}
        wanted = []
        for entry in entries:
            name = CheckpointStore.stored_name(entry["name"], self.rank)
            target = self.folder / inside(name)
            if twin := twins.get(entry["sha256"]):
                target.parent.mkdir(parents=True, exist_ok=True)
                await asyncio.to_thread(durable.link_or_copy, str(twin), str(target))
            else:
                wanted.append((entry, target))
            own = origin and kept.origin_of(origin, entry["name"], self.rank)
            self.files.append(StoredFile(name, entry["size"], entry["sha256"], own))
            self.size += entry["size"]
        await transfer.fetch_all(agent, wanted)

    def index(self, home: str, sizes: Mapping[str, int]) -> None:
        """For files that stay where they are."""
        if not all(os.path.isfile(os.path.join(home, name)) for name in sizes):
            raise LaunchError(
                f"the driver's machine does not see it in {home}. checkpoints.in_place needs a disk that all "
                "machines have at one path."
            )
        self.write(INDEX, json.dumps(sizes, indent=1))
        self.facts |= {"home": os.path.normpath(home), "in_place": True}
        self.size += sum(sizes.values())

    def write(self, name: str, text: str) -> None:
        (path := self.folder / inside(name)).parent.mkdir(parents=True, exist_ok=True)
        durable.replace_file(path, text)
        entry = files.describe(path, name)
        self.files.append(StoredFile(name, entry["size"], entry["sha256"]))
