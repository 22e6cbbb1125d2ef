"""WIDER FACE on disk, laid out as the model zoo has it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

from ranklaunch_worker.recipes.centerface.augmentation import augment
from ranklaunch_worker.recipes.centerface.faces import LANDMARKS, Faces, corners
from ranklaunch_worker.recipes.centerface.metric import LEVELS
from ranklaunch_worker.recipes.centerface.samples import Truth, training_sample, validation_sample
from ranklaunch_worker.recipes.files import existing, note_left_out, read_image, read_json, wrong_layout
from ranklaunch_worker.train.data import Array, Sample

LAYOUT = (
    "images/{train,val}/images/EVENT/*.jpg; annotations/train.json in COCO's form, with images (id, "
    "file_name) and annotations (image_id, bbox, keypoints); "
    "ground_truth/wider_{face,easy,medium,hard}_val.mat"
)


class Training:
    """The pictures that show a face."""

    def __init__(self, root: Path, size: int, max_faces: int) -> None:
        self.size, self.max_faces = size, max_faces
        pictures = _Pictures(root, "train")
        file = existing(root / "annotations" / "train.json", LAYOUT)
        coco = read_json(file, LAYOUT)
        with _understood(file):
            listed = _pictures_with_faces(coco, file)
        if not listed:
            raise wrong_layout(f"{file} lists no face", LAYOUT)
        self.entries = [(pictures.named(name, file), faces) for name, faces in listed]

    def __len__(self) -> int:
        return len(self.entries)

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        assert rng is not None
        path, faces = self.entries[index]
        return training_sample(*augment(read_image(path), faces, self.size, rng), self.max_faces, rng)


class Validation:
    def __init__(self, root: Path, size: int) -> None:
        self.size = size
        pictures = _Pictures(root, "val")
        file = existing(root / "ground_truth" / "wider_face_val.mat", LAYOUT)
        with _understood(file):
            lists = scipy.io.loadmat(file)
            names = [
                f"{event.item()}/{name.item()}.jpg"
                for event, files in zip(lists["event_list"].ravel(), lists["file_list"].ravel())
                for name in files.ravel()
            ]
            cells = _by_picture(lists["face_bbx_list"], len(names))
            self.boxes = [corners(cell.astype(np.float64).reshape(-1, 4)) for cell in cells]
        if not names:
            raise wrong_layout(f"{file} lists no picture", LAYOUT)
        self.paths = [pictures.named(name, file) for name in names]
        by_level = [self._counted(file.with_name(f"wider_{level}_val.mat")) for level in LEVELS]
        self.levels = [np.stack(rows) for rows in zip(*by_level)]

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, index: int) -> str:
        return self.paths[index].stem

    def sample(self, index: int, rng: np.random.Generator | None) -> Sample:
        truth = Truth(read_image(self.paths[index]), self.boxes[index], self.levels[index])
        return validation_sample(truth, self.size)

    def _counted(self, file: Path) -> list[Array]:
        """For each picture, which of its boxes belong to this level."""
        with _understood(existing(file, LAYOUT)):
            masks = []
            for boxes, cell in zip(self.boxes, _by_picture(scipy.io.loadmat(file)["gt_list"], len(self))):
                numbers = np.arange(1, len(boxes) + 1)  # MATLAB counts from 1
                if not np.isin(cell, numbers).all():
                    raise ValueError("it names a face that wider_face_val.mat lacks")
                masks.append(np.isin(numbers, cell))
            return masks


class _Pictures:
    """One listing of a split, so that a missing picture is noticed before training."""

    def __init__(self, root: Path, split: str) -> None:
        self.folder = existing(existing(root, LAYOUT) / "images" / split / "images", LAYOUT)
        # Not rglob, which would not enter an event that is a link.
        found = (path for pattern in ("*", "*/*") for path in sorted(self.folder.glob(pattern)))
        self.paths = {self._key(path): path for path in found}

    def named(self, name: str, listed_in: Path) -> Path:
        if (key := self._key(self.folder / name)) not in self.paths:
            raise wrong_layout(f"{self.folder / name} does not exist, but {listed_in} lists it", LAYOUT)
        return self.paths[key]

    @staticmethod
    def _key(path: Path) -> Path:
        return path.with_suffix(path.suffix.lower())


def _pictures_with_faces(coco: dict[str, Any], file: Path) -> list[tuple[str, Faces]]:
    by_picture = defaultdict(list)
    for annotation in coco["annotations"]:
        by_picture[_id_text(annotation["image_id"])].append(annotation)
    names: dict[str, str] = {}
    for image in coco["images"]:
        if (key := _id_text(image["id"])) in names:
            raise ValueError(f"{names[key]} and {image['file_name']} share the id {key}: give each its own")
        names[key] = str(image["file_name"])
    orphans = [f"image_id {key}" for key, faces in by_picture.items() if key not in names for _ in faces]
    listed, without_area, without_faces = [], [], []
    for key, name in names.items():
        faces = _faces_of(by_picture[key], name)
        without_area += [f"one in {name}"] * (len(by_picture[key]) - len(faces))
        if len(faces):
            listed.append((name, faces))
        else:
            without_faces.append(name)
    note_left_out(file, "annotations that match no image's id", orphans)
    note_left_out(file, "boxes without a finite area", without_area)
    note_left_out(file, "pictures without faces", without_faces)
    return listed


def _id_text(value: object) -> str:
    """Converters write one id as 7, "7" or 7.0, and not always alike in both lists."""
    return str(value).removesuffix(".0")


def _faces_of(annotations: list[dict[str, Any]], picture: str) -> Faces:
    """Those whose box has an area."""
    count, unlabelled = len(annotations), [0] * (3 * LANDMARKS)
    try:
        boxes = np.array([face["bbox"] for face in annotations], np.float64).reshape(count, 4)
        points = np.array([face.get("keypoints") or unlabelled for face in annotations], np.float64)
        points = points.reshape(count, LANDMARKS, 3)  # x, y, and whether it is labelled
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"each face of {picture} needs a bbox of 4 numbers, and keypoints of {len(unlabelled)} or none"
        ) from None
    faces = Faces(corners(boxes), np.where(points[..., 2:] > 0, points[..., :2], np.nan))
    return faces[np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1)]


def _by_picture(events: Array, expected: int) -> list[Array]:
    cells = [cell for event in events.ravel() for cell in event.ravel()]
    if len(cells) != expected:
        raise ValueError(f"it has entries for {len(cells)} pictures, not {expected}")
    return cells


@contextmanager
def _understood(file: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # SciPy has a different one for each kind of damage
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise wrong_layout(f"{file} cannot be used ({cause})", LAYOUT) from None
