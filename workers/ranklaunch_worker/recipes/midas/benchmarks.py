"""KITTI, Sintel and TUM, as the zoo lays them out. Each is named after the parameter that holds its path."""

from __future__ import annotations

import abc
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from ranklaunch_worker.recipes.files import existing, note_left_out, read_image, wrong_layout
from ranklaunch_worker.recipes.midas.samples import Scene, for_validation, namesake, photos_matching, visible
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array, Sample

Frame = tuple[str, Path, Path]  # its sequence, its photo and its depth


class Benchmark(abc.ABC):
    parameter: ClassVar[str]
    layout: ClassVar[str]
    depth_files: ClassVar[str]  # a pattern
    cap: ClassVar[float]  # metres
    sized_by_short_side: ClassVar[bool] = False
    unused_depth: ClassVar[str] = "depth maps without a photo"

    def __init__(self, root: Path, side: int) -> None:
        self.side = side
        self.frames = list(self.find_frames(existing(root, self.layout, self.parameter)))
        if not self.frames:
            raise self.refusal(f"{root.absolute()} holds no frames")
        unused = set(visible(root, self.depth_files)) - {depth for _, _, depth in self.frames}
        note_left_out(root, self.unused_depth, unused)

    @abc.abstractmethod
    def find_frames(self, root: Path) -> Iterator[Frame]: ...

    @abc.abstractmethod
    def read_depth(self, file: Path) -> Array:
        """In metres; 0 where it is unknown."""

    def __len__(self) -> int:
        return len(self.frames)

    def name(self, index: int) -> str:
        sequence, photo, _ = self.frames[index]
        return f"{sequence}_{photo.stem}"

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        _, photo_file, depth_file = self.frames[index]
        photo, depth = read_image(photo_file), self.read_depth(depth_file)
        if depth.shape != (photo.height, photo.width):
            raise self.refusal(f"{depth_file} is not of the size of {photo_file}")
        return for_validation(Scene(photo, depth, self.cap), self.side, self.sized_by_short_side)

    def depth_file(self, photo: Path, folder: Path, suffix: str) -> Path:
        if (file := namesake(photo, folder, [suffix])) is None:
            raise self.refusal(f"{photo} has no {folder / (photo.stem + suffix)}")
        return file

    def sixteen_bits(self, file: Path) -> Array:
        image = read_image(file, mode=None)
        if not image.mode.startswith("I"):
            raise self.refusal(f"{file} is not a 16-bit grey image")
        return np.asarray(image, np.float32)

    def refusal(self, problem: str) -> UsageError:
        return wrong_layout(problem, self.layout, self.parameter)


class Kitti(Benchmark):
    parameter = "kitti"
    layout = "DRIVE/image/NAME.png, each with a 16-bit DRIVE/depth/NAME.png"
    depth_files = "*/depth/*"
    cap = 80
    sized_by_short_side = True

    def find_frames(self, root: Path) -> Iterator[Frame]:
        for photo in photos_matching(root, "*/image/*", [".png"]):
            drive = photo.parent.parent
            yield drive.name, photo, self.depth_file(photo, drive / "depth", ".png")

    def read_depth(self, file: Path) -> Array:
        return self.sixteen_bits(file) / 256


class Sintel(Benchmark):
    """Its occlusion maps say what a second camera cannot see. Depth is known there too, so none is read."""

    parameter = "sintel"
    layout = "final_left/SCENE/NAME.png, each with a depth/SCENE/NAME.dpt"
    depth_files = "depth/*/*"
    cap = 72
    _HEADER = struct.Struct("<4sii")  # a tag, the width and the height

    def find_frames(self, root: Path) -> Iterator[Frame]:
        for photo in photos_matching(root, "final_left/*/*", [".png"]):
            scene = photo.parent.name
            yield scene, photo, self.depth_file(photo, root / "depth" / scene, ".dpt")

    def read_depth(self, file: Path) -> Array:
        try:
            content = file.read_bytes()
            tag, width, height = self._HEADER.unpack_from(content)
            if tag != b"PIEH":
                raise ValueError("it does not begin with PIEH")
            return np.frombuffer(content, "<f4", offset=self._HEADER.size).reshape(height, width)
        except (OSError, ValueError, struct.error) as error:
            raise UsageError(f"the depth map {file} cannot be read ({error}): replace it") from None


class Tum(Benchmark):
    parameter = "tum"
    layout = "SEQUENCE_person/associate.txt, with lines such as `rgb/NAME.png depth/NAME.png` (16-bit)"
    depth_files = "*/depth/*"
    unused_depth = "depth maps that no *_person/associate.txt lists"
    cap = 10

    def find_frames(self, root: Path) -> Iterator[Frame]:
        for listing in visible(root, "*_person/associate.[tT][xX][tT]"):
            folder = listing.parent
            for number, line in enumerate(self._lines(listing), 1):
                words = line.partition("#")[0].split()
                if len(words) == 4:  # TUM's own tool puts a time before each file
                    words = words[1::2]
                if len(words) == 2:
                    if absent := [word for word in words if not os.path.isfile(folder / word)]:
                        raise self.refusal(
                            f"line {number} of {listing} names {absent[0]!r}, which is no file"
                        )
                    yield folder.name, folder / words[0], folder / words[1]
                elif words:
                    raise self.refusal(f"line {number} of {listing} does not name a photo and its depth")

    def _lines(self, listing: Path) -> list[str]:
        try:
            return listing.read_text(encoding="utf-8-sig").splitlines()
        except OSError as error:
            raise self.refusal(f"{listing} cannot be read ({error.strerror})") from None
        except UnicodeDecodeError:
            raise self.refusal(f"{listing} is not in UTF-8: save it in that encoding") from None

    def read_depth(self, file: Path) -> Array:
        return self.sixteen_bits(file) / 5000


BENCHMARKS = (Kitti, Sintel, Tum)
