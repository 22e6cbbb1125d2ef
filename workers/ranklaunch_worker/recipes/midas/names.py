"""Other people's tensors under this net's names."""

from __future__ import annotations

import re
from collections import defaultdict

import numpy as np

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array

_GROUP = re.compile(r"(.+)\.convs\.(\d+)\.weight")
# A ResNeXt of torchvision or timm, which is the encoder alone. No name of the zoo's matches any of these.
_FROM_TORCH = (
    (r"^(conv|bn)1\.", r"backbone_\1."),
    (r"^layer(\d)\.", r"backbone_layer\1."),
    (r"\.downsample\.0\.", ".down_sample.conv."),
    (r"\.downsample\.1\.", ".down_sample.bn."),
    (r"(bn\d?)\.weight$", r"\1.gamma"),
    (r"(bn\d?)\.bias$", r"\1.beta"),
    (r"\.running_mean$", ".moving_mean"),
    (r"\.running_var$", ".moving_variance"),
)


def adapted(weights: dict[str, Array]) -> dict[str, Array]:
    """The zoo stores a grouped convolution as one tensor for each group; here they are joined."""
    whole = {}
    split: dict[str, dict[int, Array]] = defaultdict(dict)
    for name, value in weights.items():
        if group := _GROUP.fullmatch(name):
            split[group[1]][int(group[2])] = value
        elif not name.endswith(".num_batches_tracked"):
            whole[_renamed(name)] = value
    for layer, groups in split.items():
        if sorted(groups) != list(range(len(groups))) or len({part.shape for part in groups.values()}) > 1:
            raise UsageError(
                f"params.pretrained: the groups of {layer} are incomplete or unequal. Fetch the file again"
            )
        whole[f"{layer}.weight"] = np.concatenate([groups[number] for number in sorted(groups)])
    return whole


def _renamed(name: str) -> str:
    for pattern, replacement in _FROM_TORCH:
        name = re.sub(pattern, replacement, name)
    return name
