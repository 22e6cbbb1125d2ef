from __future__ import annotations

from ranklaunch_worker.recipes import uci_digits
from ranklaunch_worker.recipes.classification import Classifier
from ranklaunch_worker.recipes.digits.data import Pixels
from ranklaunch_worker.recipes.digits.net import DigitsNet
from ranklaunch_worker.recipes.digits.params import DigitsParams
from ranklaunch_worker.train.data import Stream, generator


class Digits(Classifier):
    data_credit = uci_digits.CREDIT

    def __init__(self, params: DigitsParams) -> None:
        training, held_out = uci_digits.load()
        self.training_data = Pixels(training, params.width, params.dropout)
        self.validation_data = Pixels(held_out, params.width, params.dropout)
        net = DigitsNet(params.width, params.batch_norm, generator(params.seed, Stream.WEIGHTS))
        super().__init__(net, uci_digits.CLASSES)
