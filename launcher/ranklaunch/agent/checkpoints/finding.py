"""Which folders a `checkpoints.watch` pattern names, or leads into, that each hold one save."""

import os
import re
from pathlib import Path

from ranklaunch import layouts
from ranklaunch.files import found_by
from ranklaunch.wire.orders import WatchOrder

_RANKS_FOLDER = re.compile(r"rank_\d+")
Found = set[tuple[Path, bool]]  # each with whether it is MindFormers', which holds all its saves


def save_folders(order: WatchOrder) -> set[tuple[str, bool]]:
    """As the pattern has them: absolute, or within the working folder."""
    cwd, found = Path(order.cwd), Found()
    pattern = order.pattern if order.done else re.sub(r"(/\*\*?)+$", "", order.pattern)
    skipped = [path for path in order.skipped if not cwd.is_relative_to(path)]
    for match in (cwd / name for name in found_by(pattern, cwd, skipped)):
        if f"{layouts.TORN_SUFFIX}/" in f"{match}/" or any(map(match.is_relative_to, skipped)):
            continue
        if order.done:
            found |= _marked_by(order.done, match if match.is_dir() else match.parent)
        elif match.is_dir():
            found |= _within(match, order.pattern)
        elif _RANKS_FOLDER.fullmatch(match.parent.name):
            found |= _within(match.parent, order.pattern)
    names = ((folder if os.path.isabs(pattern) else folder.relative_to(cwd), own) for folder, own in found)
    return {(str(name), own) for name, own in names if not any(map((cwd / name).is_relative_to, skipped))}


def _marked_by(done: str, folder: Path) -> Found:
    """The folder itself, unless it is the parent of numbered ones."""
    is_a_save = (folder / done).exists() or folder.name[-1:].isdigit()
    inner = [
        one for one in _children(folder) if one.name[-1].isdigit() and not _RANKS_FOLDER.fullmatch(one.name)
    ]
    return {(one, False) for one in ([folder] if is_a_save or not inner else inner)}


def _within(folder: Path, pattern: str) -> Found:
    if _RANKS_FOLDER.fullmatch(folder.name):
        is_wanted = not _RANKS_FOLDER.search(pattern)  # else only that rank's files are
        has_pointer = any(folder.parent.glob(f"rank_*/{layouts.MINDFORMERS_POINTER}"))
        has_files = any(
            layouts.MINDFORMERS_FILE.fullmatch(f"{folder.name}/{one.name}") for one in folder.glob("*")
        )
        return {(folder.parent, True)} if is_wanted and has_pointer and has_files else set()
    is_known = layouts.HUGGING_FACE.fullmatch(folder.name) or layouts.pointer_of(folder.name)
    if is_known or any(folder.glob(f"*{layouts.SHARD_SUFFIX}")):
        return {(folder, False)}
    inner = {one for child in _children(folder) for one in _within(child, pattern)}
    are_its_parts = not any(is_mindformers or re.search(r"\d", one.name) for one, is_mindformers in inner)
    is_numbered = layouts.NUMBERED_SAVE.fullmatch(folder.name) or (inner and folder.name[-1:].isdigit())
    return {(folder, False)} if is_numbered and are_its_parts else inner  # as in step-5/model


def _children(folder: Path) -> list[Path]:
    found = (child for child in folder.glob("*/") if not child.name.endswith(layouts.TORN_SUFFIX))
    return [child for child in found if not child.is_symlink() and child.is_dir()]
