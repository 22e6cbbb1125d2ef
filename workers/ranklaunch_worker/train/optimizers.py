"""MindSpore's optimizers, with the learning rate set from outside at every step."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
from mindspore import nn

from ranklaunch_worker.train.params import TrainParams

NO_DECAY = ("bias", "gamma", "beta")


def build(weights: Sequence[ms.Parameter], params: TrainParams) -> nn.Optimizer:
    decayed = [weight for weight in weights if not weight.name.endswith(NO_DECAY)]
    plain = [weight for weight in weights if weight.name.endswith(NO_DECAY)]
    groups = [
        {"params": members, "weight_decay": decay}
        for members, decay in ((decayed, params.weight_decay), (plain, 0.0))
        if members
    ]
    if params.optimizer == "adam":
        return nn.Adam(groups, params.lr, beta1=params.momentum)
    return nn.Momentum(groups, params.lr, params.momentum)


def state_of(optimizer: nn.Optimizer) -> dict[str, ms.Parameter]:
    """What the optimizer has accumulated, without the settings, which a resumed run may change."""
    others = {"learning_rate", "momentum", *(weight.name for weight in optimizer.parameters)}
    return {value.name: value for value in optimizer.get_parameters() if value.name not in others}
