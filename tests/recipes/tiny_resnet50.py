"""Tiny generated data sets in the layouts of ImageNet and CIFAR-10."""

import numpy as np
from PIL import Image

CLASSES = ("n01440764", "n01443537", "n01484850")


def write_imagenet(root):
    """18 images for training and 6 held out. Those of class `k` are brightest in channel `k`."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 2)):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 100, (*rng.integers(40, 70, 2), 3), np.uint8)
                pixels[..., label] += 150
                Image.fromarray(pixels).save(root / split / name / f"{name}_{number}.JPEG")
    return root


def write_cifar10(root):
    """20 records for training and 4 held out."""
    rng = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        records = rng.integers(0, 256, (4, 3073), np.uint8)
        records[:, 0] %= 10
        records.tofile(root / f"{name}.bin")
    return root


def tiny_params(folder):
    data = str(write_imagenet(folder / "imagenet"))
    return {"data": data, "width": 2, "image_size": 32, "batch_size": 4, "mode": "pynative", "steps": 4}
