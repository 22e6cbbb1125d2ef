"""The files of a checkpoint: all that a run needs to go on as if it had never stopped."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.collectives import Group
from ranklaunch_worker.train.data import Array
from ranklaunch_worker.train.loss_scale import LossScale
from ranklaunch_worker.train.statistics import Statistics
from ranklaunch_worker.train.tensors import all_finite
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

    def gather_statistics(self) -> Array:
        """A row for each rank. A collective: ranks that write nothing must call it too."""
        return self.group.gather(self.statistics.read())

    def is_finite(self, statistics: Array) -> bool:
        """The same answer on every rank, since all hold the same values."""
        shared = [p for p in self.model.values() if p.requires_grad] + list(self.optimizers.values())
        return bool(np.isfinite(statistics).all()) and all_finite(shared)

    def save(self, folder: Path, step: int, statistics: Array) -> None:
        tensors = [{"name": name, "data": parameter} for name, parameter in self.model.items()]
        ms.save_checkpoint(tensors, str(folder / MODEL), crc_check=True)
        np.savez(folder / OPTIMIZERS, **{name: value.asnumpy() for name, value in self.optimizers.items()})
        np.save(folder / STATISTICS, statistics)
        scale = {"scale_now": self.scale.value, "calm_steps": self.scale.calm_steps}
        header = {"format": FORMAT, "step": step, "lead": self.lead, **asdict(self.settings), **scale}
        (folder / HEADER).write_text(json.dumps(header, indent=2) + "\n")

    def load(self, folder: Path, counts_epochs: bool) -> tuple[int, list[str]]:
        """Restore everything. Returns the step, and remarks on whatever has changed since."""
        try:
            header = json.loads((folder / HEADER).read_text())
            saved = self._settings_in(header, folder)
            step, scale = int(header["step"]), (float(header["scale_now"]), int(header["calm_steps"]))
            self.lead = int(header["lead"]) if counts_epochs else 0
            model = _read_model(folder / MODEL)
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
        _restore(self.model, model, folder)
        _restore(self.optimizers, optimizer_state, folder)
        self.statistics.write(rows[self.group.rank if saved.world_size == self.group.size else 0])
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


def _read_model(path: Path) -> dict[str, Array]:
    # Without crc_check a flipped bit loads silently.
    return {name: value.asnumpy() for name, value in ms.load_checkpoint(str(path), crc_check=True).items()}


def _restore(parameters: Mapping[str, ms.Parameter], values: Mapping[str, Array], folder: Path) -> None:
    for name in sorted(parameters.keys() | values.keys()):
        if name not in values:
            raise _misfit(folder, f"it lacks {name}")
        if name not in parameters:
            raise _misfit(folder, f"it holds {name}, which this job does not have")
        if values[name].shape != parameters[name].shape:
            raise _misfit(folder, f"its {name} has shape {values[name].shape}, not {parameters[name].shape}")
        ops.assign(parameters[name], ms.Tensor(values[name]))


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _misfit(folder: Path, cause: str) -> UsageError:
    return UsageError(
        f"the checkpoint {folder} does not fit this job ({cause}): "
        "resume with the params that it was written with, or start a new run"
    )
