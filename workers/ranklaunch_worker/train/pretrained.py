"""Starting from somebody else's weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import mindspore as ms
import numpy as np
import safetensors.numpy
from mindspore import ops

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.recipe import Recipe

_SUFFIXES = (".ckpt", ".safetensors", ".npz")
# The zoo saves the optimizer beside the net, under the weights' own names.
_OPTIMIZER_STATE = {"moments", "moment1", "moment2", "accum", "stat"}
_NAMES_SHOWN = 6


def load(recipe: Recipe, params: TrainParams) -> list[str]:
    """Returns remarks: what was loaded, what was missing and what was left over."""
    file = _newest_file(Path(str(params.pretrained)))
    stored = {name: value for name, value in _read(file).items() if not _OPTIMIZER_STATE & {*name.split(".")}}
    net = {parameter.name: parameter for parameter in recipe.net.get_parameters()}
    stored = without_prefix(recipe.adapt(stored), net)
    wanted = chosen(list(net), params.pretrained_only, params.pretrained_skip)
    found = [name for name in wanted if name in stored]
    if not found:
        raise UsageError(
            f"params.pretrained: {file} has none of this net's weights. It holds {_some(list(stored))}, and "
            f"the net has {_some(wanted)}. Give a file of this net"
        )
    if misfits := [name for name in found if stored[name].shape != net[name].shape]:
        layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in misfits))
        raise UsageError(
            f"params.pretrained: {misfits[0]} has the shape {stored[misfits[0]].shape} in {file}, and "
            f"{net[misfits[0]].shape} in this net. To train it anew, set params.pretrained_skip to "
            f"[{_some(layers)}]"
        )
    for name in found:
        ops.assign(net[name], ms.Tensor(np.array(stored[name], order="C"), net[name].dtype))
    remarks = [f"pretrained: {len(found)} of the net's {len(net)} tensors come from {file}"]
    for what, names in (
        ("missing from the file, so they start anew", [name for name in wanted if name not in stored]),
        ("in the file but not in the net", [name for name in stored if name not in net]),
    ):
        if names:
            remarks.append(f"pretrained: {len(names)} {what}: {', '.join(names)}")
    return remarks


def without_prefix(stored: Mapping[str, Array], names: Collection[str]) -> dict[str, Array]:
    """Wrappers put their own names first. Strips the prefix with which the most names match."""
    votes = Counter({"": 0})
    for name in stored:
        starts = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
        votes.update(name[:start] for start in starts if name[start:] in names)
    [(prefix, _)] = votes.most_common(1)
    return {
        **{name: value for name, value in stored.items() if not name.startswith(prefix)},
        **{name[len(prefix) :]: value for name, value in stored.items() if name.startswith(prefix)},
    }


def chosen(names: Sequence[str], only: Sequence[str], skip: Sequence[str]) -> list[str]:
    for parameter, starts in (("pretrained_only", only), ("pretrained_skip", skip)):
        for start in starts:
            if not any(name.startswith(start) for name in names):
                tops = ", ".join(dict.fromkeys(name.split(".")[0] for name in names))
                raise UsageError(f"params.{parameter}: no name begins with '{start}'. They begin with {tops}")
    return [name for name in names if name.startswith(tuple(only) or "") and not name.startswith(tuple(skip))]


def _newest_file(path: Path) -> Path:
    if not path.exists():
        raise UsageError(
            f"params.pretrained: {path.absolute()} does not exist. Give a file that every node has"
        )
    if not path.is_dir():
        return path
    for suffix in _SUFFIXES[:2]:
        if files := list(path.glob(f"*{suffix}")):
            # Copies lose their times, and all nodes must choose alike: ModelCheckpoint counts in the name.
            return max(files, key=lambda file: (_numbers_in(file.stem), file.stat().st_mtime, file.name))
    raise UsageError(f"params.pretrained: {path} holds no .ckpt or .safetensors file. Name the file itself")


def _numbers_in(name: str) -> list[int]:
    return [int(word) for word in re.findall(r"\d+", name)]


def _read(file: Path) -> dict[str, Array]:
    if file.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"params.pretrained: cannot read {file}. Give a file ending in {', '.join(_SUFFIXES)}"
        )
    try:
        if file.suffix.lower() == ".safetensors":
            return dict(safetensors.numpy.load_file(file))
        if file.suffix.lower() == ".npz":
            with np.load(file, allow_pickle=False) as archive:
                return dict(archive)
        loaded = ms.load_checkpoint(str(file), crc_check=True)
        return {name: value.asnumpy() for name, value in loaded.items() if isinstance(value, ms.Tensor)}
    except Exception as error:  # each of the three readers has errors of its own
        cause = " ".join(str(error).split())
        raise UsageError(f"params.pretrained: {file} is damaged ({cause}). Fetch it again") from None


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
