from __future__ import annotations

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.classification import Classifier
from ranklaunch_worker.recipes.resnet50.data import EnlargedDigits
from ranklaunch_worker.recipes.resnet50.net import ResNet50Net
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.train.data import Dataset, Stream, generator


class ResNet50(Classifier):
    Params = ResNet50Params
    data_credit = uci_digits.CREDIT

    def __init__(self, params: ResNet50Params) -> None:
        training, held_out = uci_digits.load()
        self.training = EnlargedDigits(training, params.image_size, params.augment)
        self.held_out = EnlargedDigits(held_out, params.image_size, params.augment)
        net = ResNet50Net(params.classes, params.zero_init_residual, generator(params.seed, Stream.WEIGHTS))
        super().__init__(net, params.classes, params.label_smoothing)

    def training_data(self) -> Dataset:
        return self.training

    def validation_data(self) -> Dataset:
        return self.held_out
