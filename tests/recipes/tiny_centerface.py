"""A generated data set in WIDER FACE's layout: bright rectangles on noise."""

import json

import numpy as np
import scipy.io
from PIL import Image

EVENTS = {"0--Parade": ("a", "b"), "1--Handshaking": ("c",)}
BOXES = [[10, 8, 40, 44], [60, 20, 20, 24], [70, 60, 9, 10]]  # left, top, width, height
POINTS = [[20, 20], [40, 21], [31, 30], [22, 42], [38, 43]]  # of the first box
LEVELS = {"easy": [1], "medium": [1, 2], "hard": [1, 2, 3]}


def tiny_params(folder):
    write_training(folder)
    write_validation(folder)
    return {
        "data": str(folder),
        "width": 0.1,
        "image_size": 64,
        "validation_size": 64,
        "batch_size": 2,
        "mode": "pynative",
    }


def write_training(folder):
    """Eight pictures with faces, and one whose only box has no area."""
    images = [{"id": 10 + number, "file_name": f"0--Parade/{number}.jpg"} for number in range(9)]
    labelled = [value for point in POINTS for value in (*point, 1)]
    annotations = [
        {"image_id": image["id"], "bbox": box, "keypoints": labelled if box is BOXES[0] else [0] * 15}
        for image in images[:-1]
        for box in BOXES
    ]
    annotations.append({"image_id": images[-1]["id"], "bbox": [5, 5, 0, 0], "keypoints": [0] * 15})
    for image in images:
        write_picture(folder / "images/train/images" / image["file_name"], image["id"])
    (folder / "annotations").mkdir()
    (folder / "annotations/train.json").write_text(json.dumps({"images": images, "annotations": annotations}))


def write_validation(folder):
    """Three pictures, of which the last has no easy face."""
    for event, names in EVENTS.items():
        for name in names:
            write_picture(folder / "images/val/images" / event / f"{name}.jpg", ord(name))
    truth = folder / "ground_truth"
    truth.mkdir()
    lists = {
        "event_list": cells(list(EVENTS)),
        "file_list": by_picture(lambda name: name),
        "face_bbx_list": by_picture(lambda name: np.array(BOXES, np.uint8)),
    }
    scipy.io.savemat(truth / "wider_face_val.mat", lists)
    for level, numbers in LEVELS.items():
        counted = by_picture(lambda name, numbers=numbers: np.array(numbers, np.uint8)[:, None])
        if level == "easy":
            counted[1, 0][0, 0] = np.zeros((0, 0), np.uint8)
        scipy.io.savemat(truth / f"wider_{level}_val.mat", {"gt_list": counted})


def write_picture(path, seed):
    pixels = np.random.default_rng(seed).integers(0, 80, (80, 100, 3), np.uint8)
    for left, top, width, height in BOXES:
        pixels[top : top + height, left : left + width] = (250, 200, 150)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def by_picture(value_of):
    return cells([cells([value_of(name) for name in names]) for names in EVENTS.values()])


def cells(values):
    """A column of MATLAB cells."""
    column = np.empty((len(values), 1), object)
    for row, value in enumerate(values):
        column[row, 0] = value
    return column
