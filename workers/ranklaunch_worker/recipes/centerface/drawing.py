from __future__ import annotations

import math

import numpy as np
from PIL import Image, ImageDraw

from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.recipes.centerface.samples import Truth
from ranklaunch_worker.train.data import Array

_LEAST_SIDE = 384  # smaller pictures are enlarged, or the lines would hide the faces


def draw(truth: Truth, found: Faces, scores: Array, with_landmarks: bool) -> Array:
    """The true boxes in green; the detections in red, with their scores."""
    zoom = math.ceil(_LEAST_SIDE / max(truth.image.size))
    image = truth.image.resize(
        (truth.image.width * zoom, truth.image.height * zoom), Image.Resampling.NEAREST
    )
    pen, found = ImageDraw.Draw(image), found.moved(zoom)
    for box in truth.boxes * zoom:
        pen.rectangle([*np.minimum(box[:2], box[2:]), *np.maximum(box[:2], box[2:])], outline="lime")
    for box, score in zip(found.boxes.clip(0, [image.width - 1, image.height - 1] * 2), scores):
        pen.rectangle(box.tolist(), outline="red", width=2)
        pen.text((box[0] + 4, box[1] + 2), f"{score:.2f}", fill="yellow")
    if with_landmarks:
        for x, y in found.landmarks.reshape(-1, 2):
            if 0 <= x < image.width and 0 <= y < image.height:
                pen.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), fill="cyan")
    return np.asarray(image)
