"""What the recipe's data sets share: samples from a photo and its depth, and the files in a folder."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ranklaunch_worker.recipes import imagenet_colours
from ranklaunch_worker.recipes.files import note_left_out
from ranklaunch_worker.recipes.midas.params import STRIDE
from ranklaunch_worker.train.data import Array, Sample

_MEAN = np.array(imagenet_colours.MEAN, np.float32)
_DEVIATION = np.array(imagenet_colours.DEVIATION, np.float32)


@dataclass(frozen=True)
class Scene:
    """A validation photo and its depth at their own size. Depths from `cap` on are not scored."""

    photo: Image.Image
    depth: Array
    cap: float

    @property
    def known(self) -> Array:
        return (self.depth > 0) & (self.depth < self.cap)


def for_training(photo: Image.Image, target: Array, side: int) -> Sample:
    """(photo, target, mask), all square. The target is unknown wherever it is not finite."""
    target = resized(target, (side, side), Image.Resampling.NEAREST)
    known = np.isfinite(target)
    # Masking alone would not do: 0 times infinity is NaN.
    return _net_input(photo, (side, side)), np.where(known, target, np.float32(0)), known.astype(np.float32)


def for_validation(scene: Scene, side: int, of_short_side: bool = False) -> Sample:
    """(photo, scene). The photo keeps its proportions as nearly as the net's stride allows."""
    width, height = scene.photo.size
    scale = side / (min(width, height) if of_short_side else max(width, height))
    width, height = (max(1, round(length * scale / STRIDE)) * STRIDE for length in (width, height))
    return _net_input(scene.photo, (width, height)), scene


def resized(values: Array, size: tuple[int, int], method: Image.Resampling) -> Array:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize(size, method))


def visible(root: Path, pattern: str) -> list[Path]:
    """Sorted, so that all ranks number them alike."""
    found = root.glob(pattern)
    return sorted(path for path in found if not any(p.startswith(".") for p in path.relative_to(root).parts))


def photos_matching(root: Path, pattern: str, suffixes: Collection[str]) -> list[Path]:
    found = visible(root, pattern)
    photos = [path for path in found if path.suffix.lower() in suffixes]
    entered = {path.parent for path in found}  # ** matches folders as well as what they hold
    note_left_out(root, f"names that do not end in {', '.join(suffixes)}", set(found) - {*photos, *entered})
    return photos


def namesake(photo: Path, folder: Path, suffixes: Collection[str]) -> Path | None:
    """The file in `folder` that has the photo's name and one of the suffixes."""
    names = (photo.stem + cased for suffix in suffixes for cased in (suffix, suffix.upper()))
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _net_input(photo: Image.Image, size: tuple[int, int]) -> Array:
    pixels = np.asarray(photo.resize(size, Image.Resampling.BICUBIC), np.float32) / 255
    return np.ascontiguousarray(((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1))
