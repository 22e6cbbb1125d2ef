"""One optimizer step of one net: gradients, their mean over the ranks, the update."""

from __future__ import annotations

import enum
import time
from collections.abc import Sequence
from dataclasses import dataclass

import mindspore as ms

from ranklaunch_worker.train import optimizers, tensors
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.reader import Tensors
from ranklaunch_worker.train.recipe import Goal
from ranklaunch_worker.train.runtime import in_mode
from ranklaunch_worker.train.schedules import Course


class Outcome(enum.IntEnum):
    """The same on every rank. Unless all is finite, none of them applies the step."""

    APPLIED = 0
    OVERFLOW = 1  # in a gradient only
    BAD_LOSS = 2


@dataclass(frozen=True)
class Result:
    losses: dict[str, float]  # this rank's
    outcome: Outcome
    exchange_seconds: float  # spent with the peers, or waiting for them


class Update:
    def __init__(self, goal: Goal, course: Course, group: Group, is_scaled: bool) -> None:
        self.name, self.group, self.params = goal.name, group, course.params
        self.weights = goal.net.trainable_params()
        self.optimizers = optimizers.build(self.weights, course)
        loss_of, share = goal.loss, 1 / course.params.accumulate

        # Names and values leave apart: with some nets, a graph that returns a dict does not compile.
        def scaled_loss(scale: ms.Tensor, *batch: ms.Tensor) -> tuple[ms.Tensor, Sequence[str], Tensors]:
            found = loss_of(*batch)
            if isinstance(found, dict):  # not as an expression, which MindSpore miscompiles with BatchNorm
                losses = tuple(found.values())
                return losses[0] * (scale * share), tuple(found.keys()), losses
            return found * (scale * share), ("loss",), (found,)

        differentiate = ms.value_and_grad(scaled_loss, None, ms.ParameterTuple(self.weights), has_aux=True)

        def gradients_of(scale: ms.Tensor, *batch: ms.Tensor) -> tuple[Sequence[str], Tensors, Tensors]:
            (_, names, losses), gradients = differentiate(scale, *batch)
            if is_scaled:
                gradients = [gradient / scale for gradient in gradients]
            return names, losses, gradients

        self._gradients_of = in_mode(gradients_of, course.params, f"gradients of {goal.name}")

    def __call__(self, batches: Sequence[Tensors], step: int, scale: float) -> Result:
        losses, gradients = self._accumulated(batches, ms.Tensor(scale, ms.float32))
        began = time.perf_counter()
        # The loss rides along, so that the ranks reach one verdict without another message.
        loss = ms.Tensor([next(iter(losses.values()))], ms.float32)
        *gradients, loss = self.group.average_gradients([*gradients, loss], self.params.fusion)
        has_finite_loss = tensors.all_finite([loss])
        exchange_seconds = time.perf_counter() - began
        if not has_finite_loss or not tensors.all_finite(gradients):
            return Result(losses, Outcome.OVERFLOW if has_finite_loss else Outcome.BAD_LOSS, exchange_seconds)
        by_name = {weight.name: gradient for weight, gradient in zip(self.weights, gradients)}
        for optimizer in self.optimizers:
            optimizer.apply([by_name[weight.name] for weight in optimizer.weights], step)
        return Result(losses, Outcome.APPLIED, exchange_seconds)

    def _accumulated(self, batches: Sequence[Tensors], scale: ms.Tensor) -> tuple[dict[str, float], Tensors]:
        means: dict[str, float] = {}
        total: Tensors = ()
        for batch in batches:
            names, losses, gradients = self._gradients_of(scale, *batch)
            total = tensors.add(total, gradients) if total else gradients
            for name, value in zip(names, losses):
                means[name] = means.get(name, 0.0) + value.asnumpy().item() / len(batches)
        return means, total
