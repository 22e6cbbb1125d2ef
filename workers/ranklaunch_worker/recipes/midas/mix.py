"""The training sets that a mixdata.json lists: ReDWeb, others laid out like it, and MegaDepth."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import numpy as np

from ranklaunch_worker.recipes.files import existing, note_left_out, read_image, read_json, wrong_layout
from ranklaunch_worker.recipes.midas.samples import for_training, namesake, photos_matching, visible
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array, Sample

LAYOUT = (
    'mixdata.json, such as {"img": {"RW": "/ReDWeb_V1/Imgs/*"}}, beside ReDWeb_V1/Imgs/NAME.jpg and '
    "ReDWeb_V1/RDs/NAME.png; a set named Mega has HDF5 files, imgs/NAME.jpg and depths/NAME.h5"
)
_MEGA = "Mega"
_TARGET_FOLDERS = {"Imgs": "RDs", "imgs": "depths"}
_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png")
_TOP = 255  # of ReDWeb's targets


@dataclass(frozen=True)
class Pair:
    photo: Path
    target: Path
    read_target: Callable[[Path], Array]


class Mix:
    def __init__(self, root: Path, side: int) -> None:
        self.side = side
        self.pairs = [pair for name, glob in _globs(root).items() for pair in _pairs(root, name, glob)]
        used = {pair.target for pair in self.pairs}
        beside = {file for folder in {target.parent for target in used} for file in visible(folder, "*")}
        note_left_out(root, "targets without a photo", beside - used)

    def __len__(self) -> int:
        return len(self.pairs)

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        pair = self.pairs[index]
        return for_training(read_image(pair.photo), pair.read_target(pair.target), self.side)


def _globs(root: Path) -> dict[str, str]:
    file = existing(existing(root, LAYOUT) / "mixdata.json", LAYOUT)
    listing = read_json(file, LAYOUT)
    globs = listing.get("img") if isinstance(listing, dict) else None
    if not (isinstance(globs, dict) and globs and all(isinstance(glob, str) for glob in globs.values())):
        raise wrong_layout(f'{file} needs "img", with a pattern of photos for each set', LAYOUT)
    return globs


def _pairs(root: Path, name: str, glob: str) -> list[Pair]:
    # The zoo looks for MegaDepth's HDF5 files under the suffix .png.
    suffixes, read = ((".h5", ".png"), _read_hdf5) if name == _MEGA else ((".png",), _read_png)
    if name == _MEGA and importlib.util.find_spec("h5py") is None:
        raise UsageError(
            f"the set {_MEGA} in {root / 'mixdata.json'} needs h5py, which the ranks' Python lacks: "
            "run `pip install h5py` in that environment (it is ranklaunch's extra `hdf5`)"
        )
    try:
        photos = photos_matching(root, glob.lstrip("/"), _PHOTO_SUFFIXES)
    except (ValueError, IndexError):  # which of the two depends on the version of Python
        raise wrong_layout(f"'{glob}' of the set {name} is not a pattern of files", LAYOUT) from None
    if not photos:
        raise wrong_layout(f"'{glob}' of the set {name} matches no photo under {root}", LAYOUT)
    pairs = []
    for photo in photos:
        # Only below the root, whose own path may hold these words too.
        folder = root.joinpath(
            *(_TARGET_FOLDERS.get(part, part) for part in photo.parent.relative_to(root).parts)
        )
        if folder == photo.parent:
            raise wrong_layout(f"{photo} is in no folder named {' or '.join(_TARGET_FOLDERS)}", LAYOUT)
        if (target := namesake(photo, folder, suffixes)) is None:
            raise wrong_layout(f"{photo} has no {folder / (photo.stem + suffixes[0])}", LAYOUT)
        pairs.append(Pair(photo, target, read))
    return pairs


def _read_png(file: Path) -> Array:
    image = read_image(file, mode=None)
    values = np.asarray(image.convert("RGB") if image.mode == "P" else image)
    return values if values.ndim == 2 else values[:, :, 0]


def _read_hdf5(file: Path) -> Array:
    """These hold depth in no fixed unit, 0 where unknown. Inverted and scaled, it weighs as ReDWeb does."""
    import h5py

    try:
        with h5py.File(file, "r") as stored:
            depth = np.array(stored["depth"], np.float32)
        if depth.ndim != 2 or not depth.size:
            raise ValueError(f"its shape is {depth.shape}")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{file} holds no HDF5 map /depth ({error}): replace it or remove its photo"
        ) from None
    known = np.isfinite(depth) & (depth > 0)
    nearest = depth.min(where=known, initial=np.inf)
    return np.divide(_TOP * nearest, depth, out=np.full_like(depth, np.nan), where=known)
