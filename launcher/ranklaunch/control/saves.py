"""Whether a checkpoint that is a folder is whole, and of which step, from what all the nodes see of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from ranklaunch import layouts
from ranklaunch.wire.saves import Save, SaveId

_LAST_NUMBER = re.compile(r"(epoch[_-]?)?(?<![\d.])(\d{1,15})(?!\.?\d)\D*$", re.I)


@dataclass(frozen=True)
class JoinedSave:
    id: SaveId
    views: Sequence[Save | None]  # by node

    @property
    def seen(self) -> list[Save]:
        return [view for view in self.views if view]

    @cached_property
    def owners(self) -> dict[str, int]:
        """For each file, the first node that has written it; else the first that has it."""
        views = [(node, view) for node, view in reversed(list(enumerate(self.views))) if view]
        holders = {name: node for node, view in views for name in view.sizes}
        return holders | {name: node for node, view in views for name in view.fresh & view.sizes.keys()}

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: view.sizes[name] for name, node in self.owners.items() if (view := self.views[node])}

    @property
    def is_new(self) -> bool:
        return any(view.fresh for view in self.seen)

    @property
    def modified(self) -> float:
        return max(view.modified for view in self.seen)

    @property
    def marked_at(self) -> float:
        """A folder that is written anew under the same name is another save only once this has moved."""
        return max((view.marked_at for view in self.seen if view.marked_at), default=self.modified)

    @property
    def is_shared(self) -> bool:
        """Every node sees the same."""
        return all(view and view.sizes == self.seen[0].sizes for view in self.views)

    @property
    def named_step(self) -> int | None:
        number = _LAST_NUMBER.search(PurePosixPath(self.id.folder).name)
        return int(number[2]) if number and not number[1] and not self.id.tag else None

    @property
    def step(self) -> int | None:
        logged = (view.logged_step for view in self.seen if view.logged_step is not None)
        return max(logged, default=None) if self.named_step is None else self.named_step

    @property
    def home(self) -> str:
        """The folder that its trainer is given to resume from."""
        folder = PurePosixPath(self.id.folder)
        return str(folder.parent if layouts.pointer_of(self.id.folder) else folder)

    def name_at_home(self, name: str) -> str:
        return str(PurePosixPath(self.id.folder, name).relative_to(self.home))

    @property
    def pointers(self) -> dict[str, str]:
        """The files that make its trainer choose this save, by their paths within `home`."""
        if name := layouts.pointer_of(self.id.folder):
            return {name: PurePosixPath(self.id.folder).name if name == "latest" else str(self.named_step)}
        return {name: text for view in self.seen for name, text in view.pointers.items()}

    def is_marked(self, world_size: int, done: str | None) -> bool | None:
        """Whether its trainer says that it is whole. None if there is no sign of any layout's mark."""
        names, pointers = self.sizes.keys(), [text for view in self.seen for text in view.pointers.values()]
        if self.is_new and any(v.has_mark for v in self.seen) and not any(v.marked_at for v in self.seen):
            return False  # the mark is that of the save which is being written over
        if done:
            return done in names
        if self.id.tag:
            return all(self._is_named_in(f"rank_{rank}") for rank in range(world_size))
        if layouts.pointer_of(self.id.folder):
            steps = [int(number[0]) for text in pointers if (number := re.search(r"\d{1,15}", text))]
            return max(steps) >= (self.named_step or 0) if steps else None
        shard_folders = {PurePosixPath(name).parent for name in names if name.endswith(layouts.SHARD_SUFFIX)}
        has_indexes = all(str(folder / layouts.SHARD_INDEX) in names for folder in shard_folders)
        if layouts.TRAINER_STATE in names:
            states = [f"rng_state_{rank}.pth" for rank in range(world_size)]
            has_none = not any(name.startswith(("rng_state", "optimizer", "scheduler")) for name in names)
            return has_indexes and (world_size == 1 or has_none or names >= {*states})  # save_only_model
        is_trainers = any(name.startswith(("rng_state", "training_args")) for name in names)
        return False if is_trainers else has_indexes if shard_folders else None

    def _is_named_in(self, folder: str) -> bool:
        pointer = self.pointers.get(f"{folder}/{layouts.MINDFORMERS_POINTER}", "")
        named = re.search(r'"last_ckpt_file"\s*:\s*"([^"]+)"\s*[,}]', pointer)
        return bool(named and f"{folder}/{named[1]}" in self.sizes and pointer.rstrip().endswith("}"))
