"""Held-out metrics and sample images, with the samples spread over the ranks."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import mindspore as ms
import numpy as np

import ranklaunch_worker as job
from ranklaunch_worker import session
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Array, Dataset, Sample, stack, validation_share
from ranklaunch_worker.train.params import TrainParams
from ranklaunch_worker.train.reader import read_ahead
from ranklaunch_worker.train.recipe import Recipe
from ranklaunch_worker.train.runtime import in_mode
from ranklaunch_worker.train.statistics import Statistics

_PROGRESS_SECONDS = 30


class _StopRequested(Exception):
    """Raised on all ranks at the same batch."""


class Validation:
    def __init__(self, recipe: Recipe, params: TrainParams, group: Group) -> None:
        self.recipe, self.params, self.group = recipe, params, group
        found = recipe.validation_data()
        sets = found if isinstance(found, Mapping) else {"": found}
        for name, data in sets.items():
            group.check_equal_size(len(data), f"the validation data {name}".strip())
        self.sets = {f"{name}/" if name else "": data for name, data in sets.items() if len(data)}
        self.statistics = Statistics(recipe.net)
        self._predict = in_mode(recipe.predict, params, "predict")
        for name in ("evaluate", "validate_every", "validation_samples", "sample_images"):
            if getattr(params, name) and not self.sets:
                raise UsageError(f"params.{name} needs validation data, and this job has none: remove it")
        if params.sample_images and type(recipe).picture is Recipe.picture:
            raise UsageError("params.sample_images: this recipe draws none; remove it, or write picture()")
        for method in ("predict", "score"):
            if self.sets and getattr(type(recipe), method) is getattr(Recipe, method):
                raise UsageError(f"{type(recipe).__name__} has validation data, so it needs {method}()")
        for data in self.sets.values():
            data.sample(0, None)  # a set in the wrong format must not wait for the first validation

    def size(self, data: Dataset) -> int:
        return min(len(data), self.params.validation_samples or len(data))

    def report(self, step: int) -> None:
        """The metrics, which are the same on every rank, and the sample images. A stop cuts it short."""
        session.phase("validating")
        metrics = {}
        try:
            with self._net_of_rank_0():
                for prefix, data in self.sets.items():
                    own = [
                        self.recipe.score(*pair) for pair in self._predictions(prefix, self.size(data), step)
                    ]
                    summary = self.recipe.summarize(self._gathered(own, self.size(data)))
                    metrics.update({f"val/{prefix}{name}": value for name, value in summary.items()})
        except _StopRequested:
            return
        job.report(step, **metrics)
        if self.group.rank == 0:
            shown = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            print(f"validation at step {step}  {shown}", flush=True)

    def draw(self, step: int) -> None:
        with suppress(_StopRequested), self._net_of_rank_0():
            for prefix, data in self.sets.items():
                list(self._predictions(prefix, min(self.params.sample_images, self.size(data)), step))

    @contextmanager
    def _net_of_rank_0(self) -> Iterator[None]:
        """With its statistics everywhere, the score is that of the net in model.ckpt."""
        own = self.statistics.read()
        self.statistics.write(self.group.gather(own)[0])
        self.recipe.net.set_train(self.recipe.validates_in_training_mode)
        try:
            yield
        finally:
            self.recipe.net.set_train(True)
            self.statistics.write(own)

    def _predictions(self, prefix: str, size: int, step: int) -> Iterator[tuple[Any, Sample]]:
        """For this rank's share of the first `size` samples; and one padding, if that share is empty."""
        data, group, params = self.sets[prefix], self.group, self.params
        batch_size = params.validation_batch_size or params.batch_size
        share = validation_share(size, batch_size, group.rank, group.size)
        readings = (
            [functools.partial(data.sample, min(i, size - 1), None) for i in batch] for batch in share
        )
        shown = time.monotonic()
        for indices, samples in zip(share, read_ahead(readings, params.reader_threads)):
            session.phase("validating")  # a sign of life, however long it takes
            if job.should_stop():  # it has a deadline, and the step's checkpoint is yet to be written
                raise _StopRequested
            outputs = self._predict(*map(ms.Tensor, stack(samples)))
            for index, prediction, sample in zip(indices, _rows(outputs), samples):
                if index < min(size, params.sample_images):
                    name = data.name(index) if hasattr(data, "name") else str(index)
                    job.report_image(step, f"{prefix}{name}", self.recipe.picture(prediction, sample))
                if index < size or index == group.rank:
                    yield prediction, sample
            if group.rank == 0 and time.monotonic() - shown > _PROGRESS_SECONDS:
                shown = time.monotonic()
                print(f"validated {min(size, indices[-1] + group.size):,} of {size:,} samples", flush=True)

    def _gathered(self, own: list[Mapping[str, Any]], size: int) -> dict[str, Array]:
        scores = {}
        for name in own[0]:
            values = np.array([score[name] for score in own], np.float32)
            padded = np.zeros((math.ceil(size / self.group.size), *values.shape[1:]), np.float32)
            padded[: len(values)] = values
            by_rank = self.group.gather(padded.reshape(-1)).reshape(self.group.size, *padded.shape)
            scores[name] = by_rank.swapaxes(0, 1).reshape(-1, *values.shape[1:])[:size]
        return scores


def _rows(outputs: Any) -> list[Any]:
    if isinstance(outputs, (tuple, list)):
        return list(zip(*(output.asnumpy().copy() for output in outputs)))
    return list(outputs.asnumpy().copy())
