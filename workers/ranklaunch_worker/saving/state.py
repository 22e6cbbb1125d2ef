"""The objects that make up a script's training, and their files in a checkpoint."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranklaunch_worker import session
from ranklaunch_worker.saving import ckpt_file
from ranklaunch_worker.saving.members import Member, unique

# Equal files of several ranks are stored once, so what ranks have in common is in files of its own.
MODEL, OPTIMIZER, _INDEX = "model.ckpt", "optimizer.ckpt", "parameters.pkl"


class Misfit(Exception):
    """The checkpoint is of another training."""


@dataclass(frozen=True)
class Snapshot:
    arrays: Mapping[str, Mapping[str, Any]]  # by file and name
    types: Mapping[str, str]
    files: dict[str, bytes]
    with_crc: bool = True

    def check(self) -> None:
        """Nothing is refused: a script may hold an infinity on purpose."""

    def write(self, folder: Path) -> None:
        for name, arrays in self.arrays.items():
            if arrays:
                ckpt_file.write(folder / name, arrays, self.types, self.with_crc)
        for name, data in self.files.items():
            (folder / name).write_bytes(data)


class State:
    """It also has the objects of the script's earlier loops, for as long as they live."""

    def __init__(self) -> None:
        self._current: list[Member] = []
        self._earlier: list[Member] = []
        self._kinds: Counter[str] = Counter()
        self._copies: dict[str, dict[str, Any]] = {MODEL: {}, OPTIMIZER: {}}

    def use(self, owners: Iterable[Any]) -> None:
        """For the loop that begins."""
        known = {id(one.owner()): one for one in self._current + self._earlier if one.owner() is not None}
        self._current = [
            known.pop(id(owner))
            if id(owner) in known
            else Member(owner, unique(type(owner).__name__, self._kinds))
            for owner in {id(owner): owner for owner in owners if owner is not None}.values()
        ]
        self._earlier = list(known.values())

    def snapshot(self) -> Snapshot:
        """It overwrites the one before."""
        alive = [(one, owner) for one in self._current + self._earlier if (owner := one.owner()) is not None]
        named: dict[int, tuple[str, Any]] = {}
        counts: Counter[str] = Counter()
        index = {}
        for member, _ in alive:
            own = member.parameters()
            for name, one in own.items():
                named[id(one)] = named.get(id(one)) or (unique(name, counts), one)
            index[member.key] = {name: named[id(one)][0] for name, one in own.items()}, member.first_rates
        files = {f"{one.key}.state": data for one, _ in alive if (data := one.dump(named))}
        files[_INDEX] = pickle.dumps(index)
        if not named:
            return Snapshot({}, {}, files)
        from ranklaunch_worker.saving import parameters

        of_optimizers = {key for _, owner in alive for key in parameters.of_optimizers(owner)}
        parameters.copy(dict(named[key] for key in named if key not in of_optimizers), self._copies[MODEL])
        parameters.copy(dict(named[key] for key in named if key in of_optimizers), self._copies[OPTIMIZER])
        return Snapshot(self._copies, parameters.types(dict(named.values())), files, parameters.KNOWS_CRC)

    def restore(self, folder: Path, is_strict: bool) -> None:
        """Unless it is strict, what does not fit is passed over."""
        index = pickle.loads((folder / _INDEX).read_bytes())
        alive = [(one, owner) for one in self._earlier + self._current if (owner := one.owner()) is not None]
        in_use = {id(one) for member, _ in alive for one in member.parameters().values()}
        stored: dict[str, Any] = {}
        for member, owner in alive:
            try:
                if member.key not in index:
                    raise Misfit(f"it holds no {type(owner).__name__}")
                names, first_rates = index[member.key]
                _restore_the_rest(member, folder / f"{member.key}.state", in_use)
                _restore_parameters(member, names, first_rates, stored, folder)
            except Misfit as error:
                if not is_strict and member is self._current[0] and member.key not in index:
                    session.warn(
                        "the script had dropped the net of a loop that is now passed over, so the code after "
                        "that loop runs on untrained weights. Make each such training a job of its own."
                    )
                elif is_strict and member in self._current:
                    if not member.is_callback:  # those may come and go
                        raise
                    session.warn(f"the callback {member.key} is not wholly restored: {error}")


def _restore_parameters(
    member: Member,
    names: Mapping[str, str],
    first_rates: Mapping[str, bytes],
    stored: dict[str, Any],
    at: Path,
) -> None:
    """`stored` is filled at the first need."""
    if not (own := member.parameters()) and not names:
        return
    from ranklaunch_worker.saving import parameters

    for file in () if stored else filter(Path.exists, (at / MODEL, at / OPTIMIZER)):
        stored.update(parameters.read(file))
    values = {name: stored[in_file] for name, in_file in names.items()}
    for name, first in member.first_rates.items():
        if first_rates.get(name, first) != first:
            session.note("the script now sets another learning rate, so that replaces the checkpoint's")
            del own[name], values[name]
    if cause := parameters.misfit(own, values):
        raise Misfit(cause)
    parameters.assign(own, values)


def _restore_the_rest(member: Member, file: Path, in_use: set[int]) -> None:
    try:
        member.load(file.read_bytes() if file.exists() else b"", in_use)
    except (RuntimeError, ValueError, LookupError, AttributeError) as error:  # as `load_state_dict` refuses
        raise Misfit(" ".join(str(error).split())[:500]) from error
