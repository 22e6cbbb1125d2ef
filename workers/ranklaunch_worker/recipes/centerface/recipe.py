from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import mindspore as ms

from ranklaunch_worker.recipes.centerface import decoding, demo, drawing, metric, widerface
from ranklaunch_worker.recipes.centerface.faces import Faces
from ranklaunch_worker.recipes.centerface.loss import detection_loss
from ranklaunch_worker.recipes.centerface.net import CenterFaceNet
from ranklaunch_worker.recipes.centerface.params import CenterFaceParams
from ranklaunch_worker.recipes.centerface.samples import Truth
from ranklaunch_worker.train.data import Array, Dataset, Sample, Stream, generator
from ranklaunch_worker.train.recipe import Recipe

_LEAST_SCORE_DRAWN = 0.3


class CenterFace(Recipe):
    """A training sample is (pixels, targets...), a validation sample (pixels, truth)."""

    Params = CenterFaceParams
    net: CenterFaceNet

    def __init__(self, params: CenterFaceParams) -> None:
        self.params = params
        self.data_credit = "" if params.data else demo.CREDIT
        self.net = CenterFaceNet(params.width, params.heat_prior, generator(params.seed, Stream.WEIGHTS))

    def training_data(self) -> Dataset:
        params = self.params
        if params.data:
            return widerface.Training(Path(params.data), params.image_size, params.max_faces)
        return demo.Training(params.image_size, params.max_faces)

    def validation_data(self) -> Dataset:
        if self.params.data:
            return widerface.Validation(Path(self.params.data), self.params.validation_size)
        return demo.Validation(self.params.validation_size)

    def loss(self, images: ms.Tensor, *targets: ms.Tensor) -> dict[str, ms.Tensor]:
        return detection_loss(self.net(images), targets)

    def predict(self, images: ms.Tensor) -> tuple[ms.Tensor, ...]:
        maps: tuple[ms.Tensor, ...] = self.net(images)
        return maps

    def detect(self, maps: Sequence[Array], truth: Truth) -> tuple[Faces, Array]:
        """In the pixels of the picture on disk, best first, with their scores."""
        faces, scores = decoding.peaks(maps, self.params.detections)
        return decoding.soft_nms(truth.square.out_of(faces, self.params.validation_size), scores)

    def score(self, prediction: Sequence[Array], sample: Sample) -> Mapping[str, Array]:
        _, truth = sample
        faces, scores = self.detect(prediction, truth)
        outcomes = metric.match(faces.boxes, truth.boxes, truth.levels, self.params.iou)
        return metric.record(scores, outcomes, truth.levels, self.params.detections)

    def summarize(self, scores: Mapping[str, Array]) -> Mapping[str, float]:
        return metric.average_precisions(scores)

    def picture(self, prediction: Sequence[Array], sample: Sample) -> Array:
        _, truth = sample
        faces, scores = self.detect(prediction, truth)
        shown = scores >= _LEAST_SCORE_DRAWN
        # The demonstration has no landmarks to learn from.
        return drawing.draw(truth, faces[shown], scores[shown], with_landmarks=bool(self.params.data))

    def adapt(self, weights: dict[str, Array]) -> dict[str, Array]:
        return {self.net.own_name(name): value for name, value in weights.items()}
