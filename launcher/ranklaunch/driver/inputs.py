"""Bringing the spec's `inputs` to the nodes.

The driver reads the store once and passes the bytes to every node that lacks them, so the nodes need
neither a client for the store nor its credentials.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ranklaunch.background import a_few_at_a_time, every, in_background
from ranklaunch.driver.agent_client import AgentClient
from ranklaunch.driver.transfer import CHUNK_BYTES
from ranklaunch.errors import InputError
from ranklaunch.plan.binding import Node
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.store.objects import Location
from ranklaunch.store.paths import inside
from ranklaunch.wire import requests as rq

_PIECES_IN_A_BATCH = 256
_BATCH_BYTES = 4 * CHUNK_BYTES
Piece = tuple[str, int, int]  # name, offset, size


@dataclass(frozen=True)
class _Listing:
    location: Location
    sizes: dict[str, int]
    key: str  # changes whenever a file does


class Inputs:
    def __init__(self, spec: JobSpec, env: Mapping[str, str], tell: Callable[[str], None]) -> None:
        self._spec, self._env, self._tell = spec, env, tell
        self._listings: dict[str, _Listing] = {}  # kept, so that a restart does not need the store

    async def stage(self, agents: Sequence[AgentClient], nodes: Sequence[Node]) -> list[dict[str, str]]:
        """For each node, the local path of each input."""
        paths: list[dict[str, str]] = [{} for _ in nodes]
        pairs = list(zip(agents, nodes, strict=True))
        for name, source in self._spec.inputs.items():
            if "://" in source:
                found = await self._stage(f"inputs.{name}", source, pairs)
            else:
                found = await every(self._in_place(name, source, *pair) for pair in pairs)
            for of_node, path in zip(paths, found, strict=True):
                of_node[name] = path
        return paths

    async def hand_on(
        self, earlier: Checkpoint, agents: Sequence[AgentClient], nodes: Sequence[Node]
    ) -> list[tuple[str, str]]:
        """For each node, the folder of an earlier run's checkpoint, and its weights file."""
        folders = [str(earlier.folder)] * len(agents)
        if earlier.in_place is None and not all(agent.is_local for agent in agents):
            folders = await self._stage(
                "the earlier checkpoint", f"file://{earlier.folder}", list(zip(agents, nodes, strict=True))
            )
        weights = [("rank_0/" if earlier.parts else "") + name for name in earlier.weights_files_of(0)[:1]]
        return [(folder, f"{folder}/{weights[0]}" if weights else "") for folder in folders]

    async def _in_place(self, name: str, path: str, agent: AgentClient, node: Node) -> str:
        relative = os.path.relpath(path, self._spec.workdir)
        shipped = [] if relative.startswith("..") else [os.path.normpath(f"{node.workdir}/{relative}")]
        if found := await agent.ask(rq.FirstExisting([*shipped, path])):
            return found
        raise InputError(
            f"inputs.{name}: {path} does not exist on {node.host}. Put it there, or write file://{path} to "
            "have it copied."
        )

    async def _stage(self, name: str, url: str, pairs: Sequence[tuple[AgentClient, Node]]) -> list[str]:
        if url not in self._listings:
            self._listings[url] = await in_background(lambda: _list(Location(url, self._env)))
        listing = self._listings[url]
        places = await every(agent.ask(rq.OpenInput(listing.key, node.env)) for agent, node in pairs)
        lacking = [agent for (agent, _), (_, is_cached) in zip(pairs, places, strict=True) if not is_cached]
        size = f"{len(listing.sizes):,} file(s), {sum(listing.sizes.values()) / 1e6:,.1f} MB"
        doing = f"staging on {len(lacking)} node(s)" if lacking else "cached"
        self._tell(f"{name} ({size}): {doing}")
        own_name = os.path.basename(listing.location.path)
        for batch in _batches(listing.sizes) if lacking else ():
            contents = await in_background(lambda: _read(listing.location, batch))  # noqa: B023  (awaited here)
            pieces = [
                (str(inside(file or own_name)), at, data)
                for (file, at, _), data in zip(batch, contents, strict=True)
            ]
            await a_few_at_a_time(agent.ask(rq.WriteInput(pieces)) for agent in lacking)
        await every(agent.ask(rq.WriteInput([])) for agent in lacking)
        return [f"{folder}/{own_name}" if "" in listing.sizes else folder for folder, _ in places]


def _list(location: Location) -> _Listing:
    with location.explained("read"):
        if not (files := location.files()):
            raise FileNotFoundError
    versions = sorted(
        (name, info["size"], str(info.get("ETag") or info.get("mtime"))) for name, info in files.items()
    )
    key = hashlib.sha256(repr((location.url, versions)).encode()).hexdigest()[:24]
    return _Listing(location, {name: info["size"] for name, info in files.items()}, key)


def _batches(sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    total = 0
    for name, size in sizes.items():
        for offset in range(0, max(size, 1), CHUNK_BYTES):
            batch.append((name, offset, min(CHUNK_BYTES, size - offset)))
            total += batch[-1][2]
            if len(batch) == _PIECES_IN_A_BATCH or total >= _BATCH_BYTES:
                yield batch
                batch, total = [], 0
    if batch:
        yield batch


def _read(location: Location, batch: Sequence[Piece]) -> list[bytes]:
    wanted = [piece for piece in batch if piece[2]]  # a store refuses an empty range
    paths = [f"{location.path}/{name}".rstrip("/") for name, _, _ in wanted]
    starts, ends = [offset for _, offset, _ in wanted], [offset + size for _, offset, size in wanted]
    with location.explained("read"):
        found = location.fs.cat_ranges(paths, starts, ends) if wanted else []
        contents = dict(zip(wanted, found, strict=True))
        for (name, _, size), data in contents.items():
            if isinstance(data, Exception):
                raise data
            if len(data) != size:
                raise InputError(f"{location.url}/{name} changed while it was staged. Launch again.")
    return [contents.get(piece, b"") for piece in batch]
