"""Targets, decoding and average precision, against worked cases and plain loops."""

import math

import numpy as np
import pytest

from ranklaunch_worker.recipes.centerface import decoding, metric
from ranklaunch_worker.recipes.centerface.faces import Faces, overlaps
from ranklaunch_worker.recipes.centerface.targets import targets_of


def boxes(*rows):
    return np.array(rows, float).reshape(-1, 4)


def unlabelled(*rows):
    return Faces.without_landmarks(boxes(*rows))


def perfect_maps(targets):
    return [
        np.where(targets.heat == 1, 9, targets.heat - 20),
        targets.size,
        targets.offset,
        targets.landmarks,
    ]


def test_targets_of_one_face():
    faces = unlabelled([10, 6, 42, 54])  # 8 x 12 cells around (6.5, 7.5)
    faces.landmarks[0, 1] = (32, 16)
    maps = targets_of(faces, 64)
    # The radius is floor(sqrt(196 + 80.64) - 14) = 2, so sigma is 5/6.
    assert np.count_nonzero(maps.heat) == 25
    assert maps.heat[0, 7, 6] == 1
    assert maps.heat[0, 8, 4] == pytest.approx(math.exp(-5 / (2 * (5 / 6) ** 2)))
    assert maps.size[:, 7, 6] == pytest.approx([math.log(2), math.log(3)])
    assert maps.offset[:, 7, 6].tolist() == [0.5, 0.5]
    assert maps.landmarks[:, 7, 6].tolist() == [0, 0, 2 / 8, -3 / 12, 0, 0, 0, 0, 0, 0]
    assert np.argwhere(maps.landmark_mask).tolist() == [[2, 7, 6], [3, 7, 6]]
    assert np.argwhere(maps.weight).tolist() == [[0, 7, 6]]


@pytest.mark.parametrize(
    ("cells", "weight"), [(2, 0.1), (2.5, 15), (5, 15), (5.5, 10), (10, 10), (10.5, 5), (20, 5), (20.5, 1)]
)
def test_a_face_is_weighted_by_its_area(cells, weight):
    assert targets_of(unlabelled([0, 0, 4 * cells, 8]), 96).weight.sum() == pytest.approx(weight)


def test_heat_is_the_maximum_of_peaks_that_may_cross_the_edge():
    one, other = [0, 0, 6, 64], [0, 4, 40, 60]
    apart = [targets_of(unlabelled(box), 64).heat for box in (one, other)]
    assert apart[0][0, 8, 0] == 1
    assert np.array_equal(targets_of(unlabelled(one, other), 64).heat, np.maximum(*apart))


def test_faces_are_cut_to_the_picture():
    faces = unlabelled([-10, 5, 20, 30], [64, 0, 80, 20])
    faces.landmarks[0, :2] = [(-1, 10), (12, 10)]
    shown = faces.within(64)
    assert shown.boxes.tolist() == [[0, 5, 20, 30]]
    assert np.isnan(shown.landmarks[0, 0]).all()
    assert shown.landmarks[0, 1].tolist() == [12, 10]


def test_decoding_the_targets_gives_the_boxes_and_real_landmarks():
    points = np.random.default_rng(0).uniform(5, 60, (2, 5, 2))
    faces = Faces(boxes([3, 5, 22, 30], [30.5, 20, 61, 63]), points)
    found, scores = decoding.soft_nms(*decoding.peaks(perfect_maps(targets_of(faces, 64)), 200))
    assert found.boxes == pytest.approx(faces.boxes, abs=1e-4)
    assert found.landmarks == pytest.approx(points, abs=1e-4)
    assert scores == pytest.approx([1 / (1 + math.exp(-9))] * 2)


def test_only_the_highest_finite_local_maxima_are_decoded():
    heat, size, offset, points = (np.zeros((channels, 8, 8), np.float32) for channels in (1, 2, 2, 10))
    heat[0, 1, 1], heat[0, 1, 2] = 30, 40  # both are 1 after a sigmoid
    heat[0, 5, 1], heat[0, 5, 4], heat[0, 7, 7], heat[0, 3, 6] = 2, 1, np.nan, 50
    size[0, 3, 6] = np.inf
    found, _ = decoding.peaks([heat, size, offset, points], 2)
    assert found.boxes.tolist() == [[0, -4, 16, 12], [-4, 12, 12, 28]]
    nothing = decoding.peaks([heat * np.nan, size, offset, points], 2)
    assert len(decoding.soft_nms(*nothing)[0]) == 0


def test_soft_nms_lowers_reorders_and_drops():
    faces = unlabelled([0, 0, 9, 9], [0, 0, 9, 4], [50, 50, 59, 59], [0, 0, 9, 9])
    kept, scores = decoding.soft_nms(faces, np.array([0.9, 0.8, 0.6, 0.01]))
    assert kept.boxes.tolist() == faces.boxes[[0, 2, 1]].tolist()
    assert scores == pytest.approx([0.9, 0.6, 0.8 * math.exp(-0.25 / 0.5)])


def test_overlap_counts_pixels_as_the_benchmark_does():
    ious = overlaps(boxes([0, 0, 9, 9]), boxes([5, 0, 14, 9], [9, 9, 18, 18], [30, 30, 40, 40]))
    assert ious[0] == pytest.approx([50 / 150, 1 / 199, 0])


def precisions(pictures, iou=0.5):
    records = [
        metric.record(np.array(scores), metric.match(found, truth, levels, iou), levels, 16)
        for found, scores, truth, levels in pictures
    ]
    stacked = {name: np.array([record[name] for record in records], np.float32) for name in records[0]}
    return metric.average_precisions(stacked)


def test_average_precision_of_a_worked_case():
    a, b, c, elsewhere = ([x, 0, x + 19, 19] for x in (0, 40, 80, 200))
    levels = np.array([[0, 1, 0], [1, 1, 0], [1, 1, 1]], bool)
    picture = (boxes(a, a, elsewhere, b), [0.9, 0.8, 0.7, 0.6], boxes(a, b, c), levels)
    # Easy: ignored, ignored, false, hit. The others: hit, false (a second time), false, hit.
    assert precisions([picture]) == pytest.approx({"ap_easy": 0.5, "ap_medium": 1.5 / 2, "ap_hard": 1.5 / 3})


def test_no_detections_score_nothing_and_a_level_without_faces_has_no_figure():
    picture = (boxes(), [], boxes([0, 0, 9, 9]), np.array([[0], [1], [1]], bool))
    assert precisions([picture]) == {"ap_medium": 0, "ap_hard": 0}


def plain_average_precision(pictures, level, iou):
    every = [score for _, scores, _, _ in pictures for score in scores]
    judged = []
    for found, scores, truth, levels in pictures:
        seen = set()
        for box, score in zip(found, scores, strict=True) if len(truth) else ():
            best, face = max((overlaps(boxes(box), boxes(true)).item(), n) for n, true in enumerate(truth))
            if best < iou or levels[level, face]:
                judged.append(
                    ((score - min(every)) / (max(every) - min(every)), best >= iou and face not in seen)
                )
            if best >= iou:
                seen.add(face)
    faces = sum(levels[level].sum() for *_, levels in pictures)
    curve = [(0, 0)]
    for number in range(1, 1001):
        if above := [is_hit for score, is_hit in judged if score >= 1 - number / 1000]:
            curve.append((sum(above) / faces, sum(above) / len(above)))
    return sum(
        (curve[n][0] - curve[n - 1][0]) * max(precision for _, precision in curve[n:])
        for n in range(1, len(curve))
    )


@pytest.mark.parametrize("iou", [0.4, 0.5])
def test_average_precision_is_over_the_whole_set(iou):
    rng = np.random.default_rng(1)
    pictures = []
    for count in (4, 1, 0, 6, 3):
        starts = rng.uniform(0, 90, (max(count, 1), 2))
        truth = np.concatenate([starts, starts + 20], axis=1)
        found = rng.choice(truth, 2 * count + 1) + np.tile(rng.normal(0, 4, (2 * count + 1, 2)), 2)
        scores = np.sort(rng.uniform(0.2, 0.21, len(found)).astype(np.float32))[::-1].tolist()
        pictures.append((found, scores, truth[:count], rng.random(count) < [[0.4], [0.7], [1]]))
    expected = [plain_average_precision(pictures, level, iou) for level in range(3)]
    assert all(0.1 < value < 0.9 for value in expected)
    assert list(precisions(pictures, iou).values()) == pytest.approx(expected)
