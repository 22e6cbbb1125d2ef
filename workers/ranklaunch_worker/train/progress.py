"""The lines that rank 0 prints as training goes on."""

from __future__ import annotations

import datetime
import statistics
from collections.abc import Iterator, Mapping, Sequence

Values = Mapping[str, float]


class Progress:
    def __init__(self, total_steps: int, steps_per_epoch: int, global_batch: int, every: int) -> None:
        self.total_steps, self.per_epoch = total_steps, steps_per_epoch
        self.global_batch, self.every = global_batch, every
        self._since_line: list[Values] = []
        self._of_epoch: list[Values] = []

    def lines(self, step: int, values: Values, lead: int = 0) -> Iterator[str]:
        """A line has the means of the steps' `values` since the one before. `lead` is `State.lead`."""
        if not self.every:
            return
        self._since_line.append(values)
        self._of_epoch.append(values)
        position, last = step + lead, self.total_steps - lead
        epoch = f"epoch {(position - 1) // self.per_epoch + 1}/{-(-self.total_steps // self.per_epoch)}"
        if step % self.every == 0 or step == last:
            means = _means(self._since_line)
            means["ips"] = statistics.harmonic_mean(each["ips"] for each in self._since_line)
            eta = datetime.timedelta(seconds=round(means["batch_cost"] * (last - step)))
            shown = "  ".join(f"{name} {value:.4g}" for name, value in means.items())
            yield f"{epoch}  step {step}/{last}  {shown}  eta {eta}"
            self._since_line = []
        if position % self.per_epoch == 0:
            means, steps = _means(self._of_epoch), len(self._of_epoch)
            if self.per_epoch >= self.every:  # short epochs would say more than `every` asks for
                loss = f"mean loss {means['loss']:.4g}, " if "loss" in means else ""
                speed = f"{self.global_batch / means['batch_cost']:.4g} images/s on all ranks"
                yield f"{epoch} took {means['batch_cost'] * steps:.1f} s: {loss}{speed}"
            self._of_epoch = []


def _means(steps: Sequence[Values]) -> dict[str, float]:
    return {name: sum(values[name] for values in steps) / len(steps) for name in steps[0]}
