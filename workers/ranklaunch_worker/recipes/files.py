"""Reading data sets from disk, with errors that name the file or the layout that was expected."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from PIL import Image

from ranklaunch_worker.session import UsageError, note


def wrong_layout(problem: str, layout: str, parameter: str = "data") -> UsageError:
    return UsageError(f"params.{parameter}: {problem}. Expected, on every node: {layout}")


def existing(path: Path, layout: str, parameter: str = "data") -> Path:
    if not path.exists():
        raise wrong_layout(f"{path.absolute()} does not exist", layout, parameter)
    return path


def note_left_out(source: Path, kind: str, entries: Collection[object]) -> None:
    """For what a data set holds and a recipe cannot use. The ranks say the same, so it is shown once."""
    if entries:
        note(f"data: left out of {source}: {kind} ({len(entries):,}, such as {min(map(str, entries))})")


def read_json(file: Path, layout: str) -> Any:
    try:
        # Given bytes, json reads a byte-order mark.
        return json.loads(file.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError) as error:
        raise wrong_layout(f"{file} cannot be read as JSON ({error}): correct it, as UTF-8", layout) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left to itself, json keeps a key's last value and drops the others."""
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f'the key "{key}" comes twice in one object')
        values[key] = value
    return values


def read_image(path: Path, mode: str | None = "RGB") -> Image.Image:
    """Decoded whole. With `mode` None it keeps its own, such as 16 bits."""
    try:
        with Image.open(path) as image:
            return image.convert(mode) if mode else image.copy()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(
            f"the image {path} cannot be read ({error}): replace it or remove it, on every node"
        ) from None


def shipped_with(package: str, file: str, install: str) -> Path:
    """A data file of an installed package, which is not imported: that would cost every rank a second."""
    found = importlib.util.find_spec(package)
    if (
        found is not None
        and found.origin is not None
        and (path := Path(found.origin).parent / file).is_file()
    ):
        return path
    raise UsageError(
        f"{Path(file).name} comes with {install}, which the ranks' Python lacks: "
        f"run `pip install {install}` in that environment"
    )
