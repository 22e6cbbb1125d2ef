from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.classification import Classifier
from ranklaunch_worker.recipes.resnet50 import cifar10, imagenet, names
from ranklaunch_worker.recipes.resnet50.data import EnlargedDigits, Synthetic
from ranklaunch_worker.recipes.resnet50.net import ResNet50Net
from ranklaunch_worker.recipes.resnet50.params import TEN_CLASSES, ResNet50Params
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.data import Array, Dataset, Stream, generator

_CREDITS = {"digits": uci_digits.CREDIT, "synthetic": "generated noise"}


class ResNet50(Classifier):
    Params = ResNet50Params

    def __init__(self, params: ResNet50Params) -> None:
        self.params, self.root = params, Path(params.data or "")
        self.data_credit = _CREDITS.get(params.source, "")
        self.folders = imagenet.class_names(self.root) if params.source == "imagenet" else []
        needed = len(self.folders) or TEN_CLASSES
        classes = params.classes or needed
        if classes < needed:
            raise UsageError(
                f"params.classes is {classes}, and {self.root} has {needed}: raise it or set it to null"
            )
        net = ResNet50Net(params, classes, generator(params.seed, Stream.WEIGHTS))
        super().__init__(net, classes, params.label_smoothing)

    def training_data(self) -> Dataset:
        if self.params.source == "synthetic":
            return Synthetic(self.params.training_side, self.params.seed)
        return self._split(self.params.training_side, held_out=False)

    def validation_data(self) -> Dataset | Mapping[str, Dataset]:
        if self.params.source == "synthetic":
            return {}
        return self._split(self.params.validation_side, held_out=True)

    def adapt(self, weights: dict[str, Array]) -> dict[str, Array]:
        return names.adapted(weights, self.params.convention)

    def _split(self, side: int, held_out: bool) -> Dataset:
        source, augment = self.params.source, self.params.augment
        if source == "imagenet":
            return imagenet.ImageFolder(
                self.root / ("val" if held_out else "train"), self.folders, side, augment
            )
        if source == "cifar10":
            return cifar10.Cifar10(
                self.root, cifar10.HELD_OUT if held_out else cifar10.TRAINING, side, augment
            )
        return EnlargedDigits(uci_digits.load()[held_out], side, augment)
