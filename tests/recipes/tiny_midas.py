"""Generated data sets in the layouts of ReDWeb, KITTI, Sintel and TUM."""

import json
import struct

import numpy as np
from PIL import Image

NET = {"width": 2, "blocks": [1, 1, 1, 1], "image_size": 32}


def tiny_params(folder):
    return NET | {
        "data": str(write_redweb(folder / "redweb")),
        "tum": str(write_tum(folder / "tum")),
        "batch_size": 2,
        "reader_threads": 0,
    }


def photo(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def metres(height, width):
    """From 2 at the top to 8 at the bottom, in quarters, which every format holds exactly. One hole."""
    depth = np.repeat(np.round(np.linspace(8, 32, height))[:, None] / 4, width, axis=1).astype(np.float32)
    depth[0, 0] = 0
    return depth


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_listing(root, **globs):
    (root / "mixdata.json").write_text(json.dumps({"img": globs, "depth": {"RW": "/ReDWeb_V1/RDs/*"}}))


def write_redweb(root, count=8):
    for number in range(count):
        pixels = photo(40 + number, 50, number)
        save(root / f"ReDWeb_V1/Imgs/{number}.jpg", pixels)
        save(root / f"ReDWeb_V1/RDs/{number}.png", np.sort(pixels[:, :, 0], axis=0))
    write_listing(root, RW="/ReDWeb_V1/Imgs/*")
    return root


def write_kitti(root, size=(36, 72)):
    for number, drive in enumerate(("2011_09_26_drive_0002_sync", "2011_10_03_drive_0047_sync")):
        height, width = size[0] + number, size[1] + number  # as in KITTI, the drives differ a little
        save(root / drive / "image/0000000005.png", photo(height, width, number))
        save(root / drive / "depth/0000000005.png", (metres(height, width) * 256).astype(np.uint16))
    return root


def write_sintel(root, size=(22, 51)):
    (root / "depth/alley_1").mkdir(parents=True)
    for number in (1, 2):
        save(root / f"final_left/alley_1/frame_000{number}.png", photo(*size, number))
        save(root / f"occlusions/alley_1/frame_000{number}.png", np.eye(*size, dtype=np.uint8) * 255)
        content = struct.pack("<fii", 202021.25, size[1], size[0]) + metres(*size).astype("<f4").tobytes()
        (root / f"depth/alley_1/frame_000{number}.dpt").write_bytes(content)
    return root


def write_tum(root, size=(24, 32)):
    sequence = root / "rgbd_dataset_freiburg2_desk_with_person"
    for number in range(3):
        save(sequence / f"rgb/{number}.5.png", photo(*size, number))
        save(sequence / f"depth/{number}.7.png", (metres(*size) * 5000).astype(np.uint16))
    (sequence / "associate.txt").write_text("".join(f"rgb/{n}.5.png depth/{n}.7.png\n" for n in range(3)))
    return root
