"""A recipe of your own: a net that takes the noise off handwritten digits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from sklearn.datasets import load_digits

from ranklaunch_worker.train import Recipe, TrainParams


@dataclass(frozen=True)
class DenoiserParams(TrainParams):
    width: int = 128
    noise: float = 0.3


@dataclass
class NoisyDigits:
    pixels: np.ndarray
    noise: float

    def __len__(self) -> int:
        return len(self.pixels)

    def sample(self, index: int, rng: Any) -> list[np.ndarray]:
        rng = rng or np.random.default_rng(index)  # validation has none, and always gets the same noise
        return [self.pixels[index] + rng.normal(0, self.noise, 64), self.pixels[index]]


class Denoiser(Recipe):
    Params = DenoiserParams
    data_credit = "UCI handwritten digits (E. Alpaydin and C. Kaynak)"

    def __init__(self, params: DenoiserParams) -> None:
        self.net = nn.SequentialCell(nn.Dense(64, params.width), nn.ReLU(), nn.Dense(params.width, 64))
        self.pixels, self.noise = load_digits().data / 16, params.noise

    def training_data(self) -> NoisyDigits:
        return NoisyDigits(self.pixels[:1500], self.noise)

    def validation_data(self) -> NoisyDigits:
        return NoisyDigits(self.pixels[1500:], self.noise)

    def loss(self, noisy: Tensor, clean: Tensor) -> Tensor:
        return (self.net(noisy) - clean).square().mean()

    def predict(self, noisy: Tensor, clean: Tensor) -> Tensor:
        return self.net(noisy)

    def score(self, prediction: np.ndarray, sample: Any) -> dict[str, float]:
        return {"mse": np.square(prediction - sample[1]).mean()}
