"""The factor on the loss that keeps small float16 gradients from vanishing."""

from __future__ import annotations

from dataclasses import dataclass

LARGEST = 2.0**24


@dataclass
class LossScale:
    """With a `window`, it halves on an overflow and doubles after that many steps without one."""

    value: float
    window: int
    calm_steps: int = 0

    @property
    def is_used(self) -> bool:
        return self.value != 1 or self.window > 0

    def fitted(self) -> None:
        if self.window:
            self.calm_steps += 1
            if self.calm_steps >= self.window:
                self.value, self.calm_steps = min(2 * self.value, max(self.value, LARGEST)), 0

    def overflowed(self) -> bool:
        """Whether the scale could give way."""
        self.calm_steps = 0
        if not self.window or self.value <= 1:
            return False
        self.value = max(1.0, self.value / 2)
        return True
