from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mindspore as ms

from ranklaunch_worker.recipes.midas import metric, motorcycle, names
from ranklaunch_worker.recipes.midas.benchmarks import BENCHMARKS
from ranklaunch_worker.recipes.midas.loss import invariant_loss
from ranklaunch_worker.recipes.midas.mix import Mix
from ranklaunch_worker.recipes.midas.net import MidasNet
from ranklaunch_worker.recipes.midas.params import MidasParams
from ranklaunch_worker.train.data import Array, Dataset, Sample, Stream, generator
from ranklaunch_worker.train.recipe import Recipe


class Midas(Recipe):
    Params = MidasParams

    def __init__(self, params: MidasParams) -> None:
        self.params = params
        self.held_out: dict[str, Dataset] = {
            kind.parameter: kind(Path(root), params.image_size)
            for kind in BENCHMARKS
            if (root := getattr(params, kind.parameter))
        }
        if params.data is None and not (params.evaluate and self.held_out):
            self.crops, self.held_out["motorcycle"] = motorcycle.load(params.image_size)
            self.data_credit = motorcycle.CREDIT
        self.net = MidasNet(params.width, params.blocks, generator(params.seed, Stream.WEIGHTS))

    def training_data(self) -> Dataset:
        if self.params.data is None:
            return self.crops
        return Mix(Path(self.params.data), self.params.image_size)

    def validation_data(self) -> Mapping[str, Dataset]:
        return self.held_out

    def loss(self, photos: ms.Tensor, targets: ms.Tensor, masks: ms.Tensor) -> dict[str, ms.Tensor]:
        return invariant_loss(self.net(photos), targets, masks)

    def predict(self, photos: ms.Tensor) -> ms.Tensor:
        return self.net(photos)

    def score(self, prediction: Array, sample: Sample) -> Mapping[str, Any]:
        return metric.errors(prediction, sample[1])

    def summarize(self, scores: Mapping[str, Array]) -> Mapping[str, float]:
        return metric.mean_errors(scores)

    def picture(self, prediction: Array, sample: Sample) -> Array:
        return metric.comparison(prediction, sample[1])

    def adapt(self, weights: dict[str, Array]) -> dict[str, Array]:
        return names.adapted(weights)
