"""A checkpoint that is a folder, as one node sees it. Without a shared disk, each sees only a part."""

from typing import NamedTuple

from ranklaunch.wire.messages import Message


class SaveId(NamedTuple):
    folder: str  # as the pattern matched it: within the workdir, or absolute
    tag: str = ""  # for MindFormers, whose saves share their folder: EPOCH_STEP


class Save(Message):
    sizes: dict[str, int]  # by the path within the folder
    fresh: set[str]  # those that were not like this when the attempt began
    pointers: dict[str, str]  # the text of the files that name the last whole save
    modified: float  # its newest file's time
    has_mark: bool  # a file within it that marks it whole
    marked_at: float | None  # that file's time, if it is fresh
    is_closed: bool  # no process here writes to it, and no file is visibly cut short or newer than that mark
    is_quiet: bool  # it has been closed and unchanged for a moment
    logged_step: int | None  # at the time of its first file
