"""A run as TensorBoard shows it: the ranks' mean, the first ranks by themselves, and the images."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from ranklaunch.curves import Curve
from ranklaunch.store import tfevents
from ranklaunch.store.durable import append

RANKS_SHOWN = 8  # each is a line in every chart
PATIENCE_SECONDS = 30  # of a mean, for ranks that may never report that metric
LARGEST_IMAGE_BYTES = 4 << 20  # the driver's loop stands still while it computes the checksum
_IMAGE_FILE_BYTES = 4 << 20  # a mirror sends a file that has grown again, whole


class AttemptBoard:
    """Each attempt has its own files, so a record that a crash tore hides no later one. None stays open."""

    def __init__(self, root: Path, attempt: int, ranks: int, from_step: int | None) -> None:
        self._root, self._ranks, self._from_step = root, ranks, from_step
        self._file_name = f"events.out.tfevents.attempt-{attempt:06}"  # they are read in the order of names
        self._image_bytes = 0
        self._first_step: int | None = None
        self._waiting: defaultdict[str, Curve] = defaultdict(Curve)  # by metric
        self._last_mean: dict[str, int] = {}  # by metric, its step

    def add_scalars(self, rank: int, points: Sequence[tuple[float, int, Mapping[str, float]]]) -> None:
        now, step, _ = points[0]
        if self._first_step is None:
            self._first_step = step + 1 if step == self._from_step else step  # a checkpoint's step stands
        if rank < RANKS_SHOWN:
            self._write(f"rank-{rank}", now, [tfevents.scalars(*point) for point in points], self._first_step)
        if self._ranks > 1:
            means = [mean for point in points for mean in self._completed_by(rank, *point)]
            self._write("mean", now, means + self._overdue(now - PATIENCE_SECONDS), self._first_step)

    def add_image(self, rank: int, when: float, step: int, name: str, png: Path) -> None:
        if png.stat().st_size <= LARGEST_IMAGE_BYTES:
            tag = f"{name}/rank-{rank}" if rank else name
            record = tfevents.image(when, step, tag, png.read_bytes())
            self._write("images", when, [record], None, f".{self._image_bytes // _IMAGE_FILE_BYTES:06}")
            self._image_bytes += len(record)

    def flush(self) -> None:
        """The attempt is over, and no further rank will report."""
        times = [reports.since for curve in self._waiting.values() for reports in curve.steps.values()]
        if times:
            self._write("mean", min(times), self._overdue(math.inf), self._first_step)

    def _completed_by(self, rank: int, when: float, step: int, values: Mapping[str, float]) -> list[bytes]:
        records = []
        for name, value in values.items():
            curve = self._waiting[name]
            is_whole = len(curve.add(step, rank, value, when).by_rank) == self._ranks
            while is_whole and step in curve.steps:  # every rank is past the earlier steps too
                records += self._take_oldest(name)
        return records

    def _overdue(self, before: float) -> list[bytes]:
        records = []
        for name, curve in self._waiting.items():
            while curve.steps and next(iter(curve.steps.values())).since < before:
                records += self._take_oldest(name)
        return records

    def _take_oldest(self, name: str) -> list[bytes]:
        step = next(iter(self._waiting[name].steps))
        reports = self._waiting[name].steps.pop(step)
        if len(reports.by_rank) < self._ranks and step <= self._last_mean.get(name, -math.inf):
            return []  # a latecomer: TensorBoard would drop the means from its step on
        self._last_mean[name] = step
        return [tfevents.scalars(reports.since, step, {name: reports.mean})]

    def _write(
        self, folder: str, when: float, records: list[bytes], replaces_from: int | None, part: str = ""
    ) -> None:
        if not records:
            return
        path = self._root / folder / (self._file_name + part)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            start = [] if replaces_from is None else [tfevents.session_start(when, replaces_from)]
            records = [tfevents.file_version(when), *start, *records]
        append(path, b"".join(records))
