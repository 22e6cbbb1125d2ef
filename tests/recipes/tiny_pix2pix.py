"""A few generated pairs in the layout of facades."""

import numpy as np
from PIL import Image


def tiny_params(folder):
    """Writes the data set into `folder`. The left half of each picture is the negative of the right."""
    rng = np.random.default_rng(0)
    for split, numbers in (("train", range(1, 9)), ("val", (1, 2, 10))):
        (folder / split).mkdir(parents=True)
        for number in numbers:
            blocks = rng.integers(256, size=(5, 5, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            Image.fromarray(np.hstack([255 - blocks, blocks])).save(folder / split / f"{number}.jpg")
    return {"data": str(folder), "width": 2, "depth": 5, "image_size": 32, "mode": "pynative"}
