from __future__ import annotations

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.classification import Classifier
from ranklaunch_worker.recipes.digits.data import Pixels
from ranklaunch_worker.recipes.digits.net import DigitsNet
from ranklaunch_worker.recipes.digits.params import DigitsParams
from ranklaunch_worker.train.data import Dataset, Stream, generator


class Digits(Classifier):
    Params = DigitsParams
    data_credit = uci_digits.CREDIT

    def __init__(self, params: DigitsParams) -> None:
        self.training, self.held_out = (
            Pixels(part, params.width, params.dropout) for part in uci_digits.load()
        )
        net = DigitsNet(params.width, params.batch_norm, generator(params.seed, Stream.WEIGHTS))
        super().__init__(net, uci_digits.CLASSES)

    def training_data(self) -> Dataset:
        return self.training

    def validation_data(self) -> Dataset:
        return self.held_out
