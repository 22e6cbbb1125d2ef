"""From a recipe's class to a net that is ready for its first step."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.replicas import digest_of
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train import pretrained, runtime
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.recipe import Recipe
from ranklaunch_worker.train.statistics import shared_by_ranks

_RANDOM_CELLS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def build(kind: type[Recipe], params: TrainParams, group: Group) -> Recipe:
    runtime.configure(params)
    recipe = kind(params)  # type: ignore[call-arg]
    if not isinstance(getattr(recipe, "net", None), nn.Cell):
        raise UsageError(f"{kind.__name__} has no net: set self.net to a mindspore.nn.Cell in its __init__")
    recipe.net.init_parameters_data()
    recipe.net.set_train(True)
    goals = recipe.goals()
    if len({goal.name for goal in goals}) < max(1, len(goals)):
        raise UsageError(f"{kind.__name__}.goals() must return at least one Goal, each with its own name")
    for net in {id(goal.net): goal.net for goal in goals}.values():
        runtime.mix_precision(net, params.amp)
    if any(isinstance(cell, _RANDOM_CELLS) for _, cell in recipe.net.cells_and_names()):
        group.note("nn.Dropout cannot be repeated, so a resume is not exact: put the mask in the sample")
    return recipe


def first_weights(recipe: Recipe, params: TrainParams, group: Group) -> None:
    if params.pretrained:
        for remark in pretrained.load(recipe, params):
            group.note(remark)
    if group.size == 1:
        return
    weights = shared_by_ranks(recipe.net)
    digests = group.gather(np.array(list(bytes.fromhex(digest_of(weights))), np.float32))
    if (digests != digests[0]).any():
        group.note("the first weights differ between the ranks; all take rank 0's")
        for weight in weights:
            ops.assign(weight, ops.Broadcast(0)((ms.Tensor(weight.asnumpy()),))[0])
