"""Held-out metrics, with the samples spread over the ranks."""

from __future__ import annotations

import mindspore as ms
import numpy as np

from ranklaunch_worker import session
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import validation_batches
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.recipe import Recipe
from ranklaunch_worker.train.statistics import Statistics
from ranklaunch_worker.train.update import in_mode


class Validation:
    def __init__(self, recipe: Recipe, params: TrainParams, group: Group) -> None:
        self.recipe = recipe
        self.group = group
        self.batch_size = params.batch_size
        self.statistics = Statistics(recipe.net)
        predictor = recipe.predictor

        def predict(*batch: ms.Tensor) -> ms.Tensor:
            return predictor(*batch)

        self.predict = in_mode(predict, params)

    def __call__(self) -> dict[str, float]:
        """The same means on every rank. The net is left as it was found."""
        # With rank 0's statistics everywhere, the score is that of the net in model.ckpt.
        own = self.statistics.read()
        self.statistics.write(self.group.gather(own)[0])
        self.recipe.net.set_train(False)
        sums = self._sums()
        self.recipe.net.set_train(True)
        self.statistics.write(own)

        totals = self.group.gather(np.array(sums, np.float32)).sum(axis=0, dtype=np.float64)
        count = len(self.recipe.validation_data)
        return {f"val/{name}": float(total) / count for name, total in zip(self.recipe.metrics, totals)}

    def _sums(self) -> list[float]:
        sums = dict.fromkeys(self.recipe.metrics, 0.0)
        data = self.recipe.validation_data
        for batch, count in validation_batches(data, self.batch_size, self.group.rank, self.group.size):
            session.phase("validating")  # a sign of life, however long it takes
            scores = self.recipe.score(self.predict(*(ms.Tensor(array) for array in batch)), batch)
            for name in sums:
                sums[name] += float(scores[name][:count].sum(dtype=np.float64))
        return list(sums.values())
