"""A recipe whose validation shows which samples it saw, and whose ranks start from different weights."""

import os
from dataclasses import dataclass

import numpy as np
from mindspore import nn

from ranklaunch_worker.train import Arrays, Recipe, TrainParams, options


@dataclass(frozen=True)
class CountingParams(TrainParams):
    numbers: str = options.path()


class Counting(Recipe):
    Params = CountingParams

    def __init__(self, params):
        self.net = nn.Dense(1, 1, weight_init=float(os.environ.get("RANK_ID", 0)))
        self.numbers = np.loadtxt(params.numbers)[:, None]

    def training_data(self):
        return Arrays(self.numbers)

    def validation_data(self):
        return {"all": Arrays(self.numbers), "one": Arrays(self.numbers[:1])}

    def loss(self, numbers):
        return self.net(numbers).square().mean()

    def predict(self, numbers):
        return numbers, 2 * numbers

    def score(self, prediction, sample):
        return {"pair": np.concatenate(prediction)}

    def summarize(self, scores):
        pairs = scores["pair"]
        return {
            "count": len(pairs),
            "in_order": pairs[:, 0] @ np.arange(len(pairs)),
            "doubled": pairs[:, 1].sum(),
        }

    def picture(self, prediction, sample):
        return np.full((2, 3), prediction[0], np.uint8)
