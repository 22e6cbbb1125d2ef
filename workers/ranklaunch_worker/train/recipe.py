"""What the trainer needs to know about a model."""

from __future__ import annotations

import abc
from collections.abc import Mapping

import mindspore as ms
from mindspore import nn

from ranklaunch_worker.train.data import Array, Batch, Dataset


class Recipe(abc.ABC):
    """Built from its parameters on every rank.

    The first weights must follow from the seed alone, as nothing is broadcast. Dropout masks and
    augmentation belong in the samples: MindSpore's random operators cannot be made to repeat.
    """

    net: nn.Cell  # everything that is saved in model.ckpt
    objective: nn.Cell  # a training batch -> its mean loss
    predictor: nn.Cell  # a validation batch -> what `score` needs
    training_data: Dataset
    validation_data: Dataset
    data_credit: str
    metrics: tuple[str, ...]  # known beforehand, since a rank may get no validation sample

    @abc.abstractmethod
    def score(self, prediction: ms.Tensor, batch: Batch) -> Mapping[str, Array]:
        """For each of `metrics`, one value per sample. The trainer reports their mean."""
