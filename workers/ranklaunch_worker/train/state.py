"""The files of a checkpoint: all that a run needs to go on as if it had never stopped."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from mindspore import nn

from ranklaunch_worker.saving import ckpt_file, parameters
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.loss_scale import LossScale
from ranklaunch_worker.train.statistics import Statistics
from ranklaunch_worker.train.update import Update

FORMAT = 1
MODEL, OPTIMIZERS, STATISTICS, HEADER = "model.ckpt", "optimizers.npz", "statistics.npy", "trainer.json"


@dataclass(frozen=True)
class Settings:
    """What a run is, as far as a checkpoint depends on it."""

    recipe: str
    optimizer: str
    seed: int
    world_size: int
    global_batch: int
    steps_per_epoch: int
    total_steps: int
    loss_scale: float


@dataclass(frozen=True)
class Snapshot:
    """The state after a step, in the host's memory. Any thread may use it: it calls no MindSpore."""

    step: int
    header: Mapping[str, object]
    model: Mapping[str, Array]
    types: Mapping[str, str]
    trained: Sequence[str]  # a frozen tensor may hold an infinity on purpose
    optimizers: Mapping[str, Array]
    statistics: Array

    def check(self) -> None:
        arrays = [self.statistics, *(self.model[name] for name in self.trained), *self.optimizers.values()]
        if not all(np.isfinite(array).all() for array in arrays):
            raise diverged(
                f"the net or its optimizer holds values that are not finite after step {self.step}"
            )

    def write(self, folder: Path) -> None:
        ckpt_file.write(folder / MODEL, self.model, self.types)
        np.savez(folder / OPTIMIZERS, **self.optimizers)
        np.save(folder / STATISTICS, self.statistics)
        (folder / HEADER).write_text(json.dumps(self.header, indent=2) + "\n")


class State:
    def __init__(
        self, net: nn.Cell, updates: Sequence[Update], scale: LossScale, settings: Settings, group: Group
    ) -> None:
        self.scale, self.settings, self.group = scale, settings, group
        self.statistics = Statistics(net)
        # How far the data and the schedule are ahead of the step's number, after a new global batch.
        self.lead = 0
        self.model = {parameter.name: parameter for parameter in net.get_parameters()}
        self.optimizers = {
            f"{update.name}{f'.{optimizer.match}' if optimizer.match else ''}/{name}": parameter
            for update in updates
            for optimizer in update.optimizers
            for name, parameter in optimizer.state().items()
        }
        self._model_copy: dict[str, Array] = {}
        self._optimizers_copy: dict[str, Array] = {}

    def gather_statistics(self) -> Array:
        """A row for each rank. A collective: ranks that write nothing must call it too."""
        return self.group.gather(self.statistics.read())

    def snapshot(self, step: int, statistics: Array) -> Snapshot:
        """It overwrites the one before. `statistics` has a row for each rank, or only this rank's."""
        scale = {"scale_now": self.scale.value, "calm_steps": self.scale.calm_steps}
        header = {"format": FORMAT, "step": step, "lead": self.lead, **asdict(self.settings), **scale}
        parameters.copy(self.model, self._model_copy)
        parameters.copy(self.optimizers, self._optimizers_copy)
        types = parameters.types(self.model)
        trained = [name for name, parameter in self.model.items() if parameter.requires_grad]
        return Snapshot(step, header, self._model_copy, types, trained, self._optimizers_copy, statistics)

    def load(self, folder: Path, counts_epochs: bool) -> tuple[int, list[str]]:
        """Restore everything. Returns the step, and remarks on whatever has changed since."""
        try:
            header = json.loads((folder / HEADER).read_text())
            saved = self._settings_in(header, folder)
            step, scale = int(header["step"]), (float(header["scale_now"]), int(header["calm_steps"]))
            self.lead = int(header["lead"]) if counts_epochs else 0
            model = parameters.read(folder / MODEL)
            with np.load(folder / OPTIMIZERS, allow_pickle=False) as archive:
                optimizer_state = dict(archive)
            rows = np.load(folder / STATISTICS, allow_pickle=False)
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            raise UsageError(
                f"the checkpoint {folder} is damaged or was not written by a recipe ({_one_line(error)}): "
                "resume from an earlier one, or start a new run"
            ) from error
        if self.scale.window and saved.loss_scale == self.settings.loss_scale:
            self.scale.value, self.scale.calm_steps = scale
        for own, values in ((self.model, model), (self.optimizers, optimizer_state)):
            if cause := parameters.misfit(own, values):
                raise _misfit(folder, cause)
            parameters.assign(own, values)
        self.statistics.write(rows[self.group.rank if len(rows) == self.group.size else 0])
        if counts_epochs and saved.global_batch != self.settings.global_batch:
            done = (step + self.lead) / saved.steps_per_epoch
            self.lead = round(done * self.settings.steps_per_epoch) - step
            saved = replace(saved, total_steps=self.settings.total_steps)  # in epochs it is as long as before
        return step, self._changes_since(saved)

    def _settings_in(self, header: Mapping[str, object], folder: Path) -> Settings:
        if header["format"] != FORMAT:
            raise UsageError(
                f"the checkpoint {folder} has format {header['format']}, and this version reads format "
                f"{FORMAT}: resume with the version of ranklaunch that wrote it"
            )
        now = asdict(self.settings)
        for name in ("recipe", "optimizer"):
            if header[name] != now[name]:
                raise _misfit(folder, f"its {name} is {header[name]}, not {now[name]}")
        return Settings(**{name: header[name] for name in now})  # type: ignore[arg-type]

    def _changes_since(self, saved: Settings) -> list[str]:
        effects = {
            "seed": "the order of the samples changes",
            "global_batch": "the order of the samples changes",
            "total_steps": "the schedule follows the new length from here on",
            "loss_scale": "rounding may differ",
            "world_size": (
                "every rank starts from rank 0's BatchNorm statistics"
                if self.statistics.parameters
                else "rounding may differ"
            ),
        }
        old, new = asdict(saved), asdict(self.settings)
        return [
            f"{name.replace('_', ' ')}: {old[name]} in the checkpoint, {new[name]} now; {effect}"
            for name, effect in effects.items()
            if old[name] != new[name]
        ]


def diverged(cause: str) -> FloatingPointError:
    return FloatingPointError(f"{cause}: lower params.lr or params.loss_scale, or raise params.warmup")


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _misfit(folder: Path, cause: str) -> UsageError:
    return UsageError(
        f"the checkpoint {folder} does not fit this job ({cause}): "
        "resume with the params that it was written with, or start a new run"
    )
