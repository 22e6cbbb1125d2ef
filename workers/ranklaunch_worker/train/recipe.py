"""What the trainer needs to know about a model."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, ClassVar

import numpy as np
from mindspore import nn

from ranklaunch_worker.train.data import Array, Dataset, Sample
from ranklaunch_worker.train.params import TrainParams


@dataclass(frozen=True)
class Goal:
    """A net with an optimizer of its own, and the loss that it minimises."""

    name: str
    net: nn.Cell
    loss: Callable[..., Any]  # like `Recipe.loss`


class Recipe(abc.ABC):
    """Built from its parameters on every rank, as `Class(params)`.

    Dropout masks and augmentation belong in the samples: MindSpore's random operators cannot be made to
    repeat. `loss` and `predict` are compiled in graph mode; everything else is plain Python on NumPy arrays.
    """

    Params: ClassVar[type[TrainParams]] = TrainParams

    net: nn.Cell  # everything that is saved in model.ckpt
    data_credit = ""
    # BatchNorm then uses each validation batch's own statistics.
    validates_in_training_mode = False

    @abc.abstractmethod
    def training_data(self) -> Dataset:
        """Not called when the job only evaluates."""

    def validation_data(self) -> Dataset | Mapping[str, Dataset]:
        """One held-out set, or several by name, whose metrics become `val/SET/NAME`."""
        return {}

    @abc.abstractmethod
    def loss(self, *batch: Any, **_: Any) -> Any:
        """The mean loss of a training batch; or a dict of metrics, of which the first is minimised."""

    def goals(self) -> Sequence[Goal]:
        """Each step updates these in turn, on the same batch."""
        return [Goal("main", self.net, self.loss)]

    def predict(self, *batch: Any, **_: Any) -> Any:
        """A tensor, or a tuple of them, with a row for each sample of a validation batch."""
        raise NotImplementedError

    def score(self, prediction: Any, sample: Sample) -> Mapping[str, Any]:
        """One sample's numbers. An array will do too, if it has the same shape for every sample."""
        raise NotImplementedError

    def summarize(self, scores: Mapping[str, Array]) -> Mapping[str, float]:
        """A set's metrics from its scores, which have a float32 row for each sample, in order."""
        return {name: float(values.mean(dtype=np.float64)) for name, values in scores.items()}

    def picture(self, prediction: Any, sample: Sample) -> Array:
        """A sample image: uint8, (height, width) or (height, width, 3)."""
        raise NotImplementedError

    def adapt(self, weights: dict[str, Array]) -> dict[str, Array]:
        """A pretrained file's tensors under this net's names. A prefix on all of them may stay."""
        return weights
