"""How well-known trainers lay out a checkpoint that is a folder. See docs/reference/checkpoints.md."""

import re
from pathlib import PurePosixPath

HUGGING_FACE = re.compile(r"checkpoint-\d+")
NUMBERED_SAVE = re.compile(r".*(step|iter|epoch|checkpoint)\D?\d+")
# For these, a file beside the folders names the last one that is whole.
POINTERS = {
    re.compile(r"iter(ation)?_\d+"): "latest_checkpointed_iteration.txt",
    re.compile(r"global_step\d+"): "latest",
}
# Each MindFormers rank has one folder for all its saves, in which a file names the last.
MINDFORMERS_FILE = re.compile(r"(rank_\d+)/[^/]*\1(?:_\d+)?-(\d+_\d+)\.(safetensors|ckpt)")
MINDFORMERS_POINTER = "meta.json"
SHARD_SUFFIX, SHARD_INDEX = ".distcp", ".metadata"  # of torch.distributed.checkpoint
TRAINER_STATE = "trainer_state.json"  # Hugging Face's first rank writes it last
MARKS = (SHARD_INDEX, TRAINER_STATE)
BEFORE_THE_MARK = re.compile(r"\.distcp$|^(pytorch_)?model\W|^optimizer\.pt$")
TORN_SUFFIX = ".torn"  # of the folder that takes what is moved aside
# The first form is a number that names a thing, and stays.
_NUMBER = re.compile(
    r"(?<![a-z])((?:top|fold|stage|rank|seed)[_-]?\d+)|(?<![a-z\d])[\da-f]{8,}(?![a-z\d])|\d+(?:\.\d+)?", re.I
)


def pointer_of(folder: str) -> str | None:
    return next((name for form, name in POINTERS.items() if form.fullmatch(PurePosixPath(folder).name)), None)


def kind_of(path: str) -> str:
    """Files whose paths differ only in numbers or hashes are of one kind: the newer replaces the older."""
    return _NUMBER.sub(lambda match: match[1] or "#", path)
