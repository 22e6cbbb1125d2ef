from __future__ import annotations

from collections.abc import Mapping, Sequence

import mindspore as ms
from mindspore import ops

from ranklaunch_worker.recipes.pix2pix import data, metric, zoo
from ranklaunch_worker.recipes.pix2pix.loss import discriminator_losses, generator_losses
from ranklaunch_worker.recipes.pix2pix.net import Nets
from ranklaunch_worker.recipes.pix2pix.params import Pix2PixParams
from ranklaunch_worker.train.data import Array, Dataset, Sample, Stream, generator
from ranklaunch_worker.train.recipe import Goal, Recipe


class Pix2Pix(Recipe):
    Params = Pix2PixParams

    def __init__(self, params: Pix2PixParams) -> None:
        self.params = params
        self.l1_weight = params.l1_weight
        self.data_credit = "" if params.data else data.CREDIT
        self.validates_in_training_mode = params.validates_one_by_one
        self.net = Nets(params, generator(params.seed, Stream.WEIGHTS))

    def training_data(self) -> Dataset:
        return data.load(self.params, "train")

    def validation_data(self) -> Dataset:
        return data.load(self.params, self.params.validation_split)

    def goals(self) -> Sequence[Goal]:
        return [
            Goal("discriminator", self.net.discriminator, self.discriminator_loss),
            Goal("generator", self.net.generator, self.loss),
        ]

    def discriminator_loss(
        self, source: ms.Tensor, target: ms.Tensor, *masks: ms.Tensor
    ) -> dict[str, ms.Tensor]:
        output = ops.stop_gradient(self.net.generator(source, *masks))
        return discriminator_losses(
            self.net.discriminator(source, target), self.net.discriminator(source, output)
        )

    def loss(self, source: ms.Tensor, target: ms.Tensor, *masks: ms.Tensor) -> dict[str, ms.Tensor]:
        output = self.net.generator(source, *masks)
        return generator_losses(self.net.discriminator(source, output), output, target, self.l1_weight)

    def predict(self, source: ms.Tensor, target: ms.Tensor) -> ms.Tensor:
        return self.net.generator(source)

    def score(self, prediction: Array, sample: Sample) -> Mapping[str, float]:
        return metric.errors(prediction, sample[1])

    def picture(self, prediction: Array, sample: Sample) -> Array:
        return metric.side_by_side(sample[0], prediction, sample[1])

    def adapt(self, weights: dict[str, Array]) -> dict[str, Array]:
        return {zoo.our_name(name): value for name, value in weights.items()}
