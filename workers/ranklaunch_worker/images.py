"""Sample images on their way to the run folder."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ranklaunch_worker import session


def report_image(step: int, name: str, image: Any) -> None:
    """Record a picture: (height, width) or (height, width, 3 or 4); uint8, or floats from 0 to 1."""
    step = session.whole_step(step)
    pixels = np.asarray(image.asnumpy() if hasattr(image, "asnumpy") else image)
    if pixels.shape[2:] not in ((), (3,), (4,)) or pixels.ndim < 2 or not pixels.size:
        raise ValueError(
            f"the image {name!r} must be (height, width) or (height, width, 3), not {pixels.shape}"
        )
    if pixels.dtype.kind in "fb":
        pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255)
    picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if session.channel is None:
        folder = Path("images") / str(step)
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / (re.sub(r"[^\w.-]", "_", name) + ".png"))
        return
    try:
        descriptor, path = tempfile.mkstemp(prefix="image-", suffix=".png", dir=session.channel.folder)
        with os.fdopen(descriptor, "wb") as file:
            picture.save(file, "PNG")
        session.send("image", step=step, name=str(name), file=os.path.basename(path))
    except OSError as error:  # no picture is worth the job
        with contextlib.suppress(OSError):
            session.send("lost_image", step=step, text=str(error))
