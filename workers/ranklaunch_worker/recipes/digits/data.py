from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranklaunch_worker.recipes.uci_digits import Split
from ranklaunch_worker.train.data import Array


@dataclass(frozen=True)
class Pixels:
    """(label, 64 pixels), and in training with dropout the sample's mask too."""

    split: Split
    width: int
    dropout: float

    def __len__(self) -> int:
        return len(self.split.labels)

    def sample(self, index: int, rng: np.random.Generator | None) -> list[Array]:
        sample = [self.split.labels[index], self.split.images[index].reshape(-1)]
        if rng is not None and self.dropout:
            kept = rng.random(self.width) >= self.dropout
            sample.append((kept / (1 - self.dropout)).astype(np.float32))
        return sample
