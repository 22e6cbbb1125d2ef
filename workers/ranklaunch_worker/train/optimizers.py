"""MindSpore's optimizers, one for each parameter group, with the rate set from outside at every step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import mindspore as ms
from mindspore import nn, ops

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.runtime import in_mode
from ranklaunch_worker.train.schedules import Course

NO_DECAY = ("bias", "gamma", "beta")


class GroupOptimizer:
    """For the weights of one net that share a schedule. `match` is empty for those in no group."""

    def __init__(self, match: str, weights: Sequence[ms.Parameter], course: Course) -> None:
        self.match, self.course = match, course
        params = course.params
        is_lars = params.optimizer == "lars"
        decayed = [weight for weight in weights if not weight.name.endswith(NO_DECAY)]
        plain = [weight for weight in weights if weight.name.endswith(NO_DECAY)]
        members = [
            {"params": some, "weight_decay": decay}
            for some, decay in ((decayed, 0.0 if is_lars else params.weight_decay), (plain, 0.0))
            if some
        ]
        if params.optimizer == "adam":
            self._optimizer = nn.Adam(members, params.lr, beta1=params.momentum, beta2=params.beta2 or 0.999)
        else:
            kind = nn.SGD if params.optimizer == "sgd" else nn.Momentum
            self._optimizer = kind(members, params.lr, params.momentum)
        self.weights = [*decayed, *plain]
        self._lars = None
        if is_lars and decayed:
            self._lars = in_mode(_Lars(decayed, params), params, f"lars from {decayed[0].name}")
        self._decayed = len(decayed)

    def apply(self, gradients: Sequence[ms.Tensor], step: int) -> None:
        """`gradients` are in the order of `weights`."""
        if self._lars is not None:
            gradients = [*self._lars(*gradients[: self._decayed]), *gradients[self._decayed :]]
        ops.assign(self._optimizer.learning_rate, ms.Tensor(self.course.rate(step), ms.float32))
        self._optimizer(tuple(gradients))

    def state(self) -> dict[str, ms.Parameter]:
        """What it has accumulated, without the settings, which a resumed run may change."""
        others = {"learning_rate", "momentum", *(weight.name for weight in self.weights)}
        return {value.name: value for value in self._optimizer.get_parameters() if value.name not in others}


def build(weights: Sequence[ms.Parameter], course: Course) -> list[GroupOptimizer]:
    """A weight belongs to the first group that matches its name."""
    params, optimizers = course.params, []
    for group in (*params.groups, {"match": ""}):
        members = [weight for weight in weights if group["match"] in weight.name]
        weights = [weight for weight in weights if group["match"] not in weight.name]
        if members:
            own = replace(course, params=params.of_group(group))
            optimizers.append(GroupOptimizer(group["match"], members, own))
    return optimizers


def check_groups(optimizers: Sequence[GroupOptimizer], params: TrainParams) -> None:
    matches = [group["match"] for group in params.groups]
    for number, match in enumerate(matches):
        if match in matches[:number] or all(optimizer.match != match for optimizer in optimizers):
            tops = dict.fromkeys(weight.name.split(".")[0] for each in optimizers for weight in each.weights)
            raise UsageError(
                f"params.groups: '{match}' matches no weight that an earlier group has not taken. "
                f"The weights' names begin with {', '.join(tops)}"
            )


class _Lars(nn.Cell):
    """Scales each tensor's gradient by its trust ratio. MindSpore's own LARS has no CPU kernel."""

    def __init__(self, weights: Sequence[ms.Parameter], params: TrainParams) -> None:
        super().__init__(auto_prefix=False)
        self.weights = ms.ParameterTuple(weights)
        self.decay = params.weight_decay
        self.coefficient = params.lars_coefficient or 0.001

    def construct(self, *gradients: ms.Tensor) -> list[ms.Tensor]:
        scaled = []
        for weight, gradient in zip(self.weights, gradients):
            size, slope = weight.square().sum().sqrt(), gradient.square().sum().sqrt()
            trust = self.coefficient * size / (slope + self.decay * size)
            # A tensor that starts at zero would otherwise never move.
            trust = ops.select(ops.logical_and(size > 0, slope > 0), trust, ops.ones_like(trust))
            scaled.append(trust * (gradient + self.decay * weight))
        return scaled
