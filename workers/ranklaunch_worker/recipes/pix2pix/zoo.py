"""The model zoo's names for our tensors. Its wrappers add prefixes, so only a name's end counts."""

from __future__ import annotations

import re

# Each level of its U-Net is a list named `model`. The next level is entry 1 of the outermost, else entry 3.
_GENERATOR = re.compile(r"(?:.*\.)?model\.model\.(?P<nesting>1\.model\.(?:3\.model\.)*)?(?P<entry>\d)\.\w+")
_DISCRIMINATOR = re.compile(r"(?:.*?\.)??features\.(?P<entry>[02-5])\.(?:features\.\d\.)?\w+")


def our_name(name: str) -> str:
    """A name that is not the zoo's stays as it is."""
    tensor = name.rpartition(".")[2]
    layer = "conv" if tensor in ("weight", "bias") else "norm"
    if found := _GENERATOR.fullmatch(name):
        level = (found["nesting"] or "").count("model")
        side = "down" if int(found["entry"]) < 3 else "up"
        return f"generator.{side}.{level}.{layer}.{tensor}"
    if found := _DISCRIMINATOR.fullmatch(name):
        entry = int(found["entry"])  # entry 1 is an activation
        if entry == 5:
            return f"discriminator.head.{tensor}"
        return f"discriminator.stages.{max(0, entry - 1)}.{layer}.{tensor}"
    return name
