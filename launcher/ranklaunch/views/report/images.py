"""As many sample images as fit the page, as small copies."""

from __future__ import annotations

import base64
import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ranklaunch.store.paths import is_inside

LONGEST_SIDE = 320
_MOST_STEPS = 6  # of one name and rank
_LARGEST_PNG_BYTES = 24 << 10  # a larger one is most likely a photo, for which JPEG is a tenth
_LEAST_BYTES_AN_IMAGE = 8 << 10  # bounds the images that are opened, and the length of the page


@dataclass
class Gallery:
    series: dict[tuple[int, str], dict[int, str]]  # by rank and name, then by step: a data URL
    left_out: int
    unreadable: int


def gallery(folder: Path, events: Iterable[Mapping[str, Any]], budget: int) -> Gallery:
    """`budget` is in bytes of the page. Every name gets its newest image before any gets a second."""
    files: defaultdict[tuple[int, str], dict[int, str]] = defaultdict(dict)
    for event in events:
        if event["kind"] == "image":
            files[event["rank"], event["name"]][event["step"]] = event["file"]
    turns = itertools.zip_longest(*([(key, step) for step in _spread(files[key])] for key in sorted(files)))
    result = Gallery({}, sum(map(len, files.values())), 0)
    for key, step in filter(None, itertools.chain.from_iterable(turns)):
        url = _data_url(folder, files[key][step])
        budget -= max(len(url or ""), _LEAST_BYTES_AN_IMAGE)
        if budget < 0:
            break
        result.left_out -= 1
        if url:
            result.series.setdefault(key, {})[step] = url
        else:
            result.unreadable += 1
    return result


def _spread(steps: Iterable[int]) -> list[int]:
    """Evenly from the newest to the first."""
    newest_first = sorted(steps, reverse=True)
    places = {round(turn * (len(newest_first) - 1) / (_MOST_STEPS - 1)) for turn in range(_MOST_STEPS)}
    return [newest_first[place] for place in sorted(places)]


def _data_url(folder: Path, name: str) -> str | None:
    try:
        path = folder / name
        if not is_inside(folder, path) or not path.is_file():
            return None
        with Image.open(path, formats=["PNG"]) as image:
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            kind, data = "png", _encoded(image, "PNG")
            if len(data) > _LARGEST_PNG_BYTES:
                kind, data = "jpeg", _encoded(image.convert("RGB"), "JPEG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Pillow's words for damage
        return None
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _encoded(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return buffer.getvalue()
