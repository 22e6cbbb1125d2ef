"""Turning positions within epochs into steps that count on across them."""

_COUNTS_ON = -1  # as an epoch's length: the script's steps already count on across epochs


class StepCounter:
    def __init__(self, first_epoch: int | None = None, epoch_length: int = 0) -> None:
        """What an earlier attempt learnt lets a script that resumes in epoch 3 count from there."""
        self.first_epoch = first_epoch
        self.epoch_length = epoch_length
        self._starts: dict[int | None, int] = {}
        self._start = 0  # of the newest epoch
        self._position = 0
        self._reach = 0  # how many steps of one epoch the log has shown
        self._from_zero = False
        self._saved_reach = 0
        self._interval = self._intervals = 0  # while every line so far has come after as many steps

    def total(self, epochs: int | None, length: int) -> int:
        """From a line's `epoch 1/epochs, step 5/length`. 0 if they do not tell."""
        if self.epoch_length == _COUNTS_ON:
            return length
        if self.first_epoch is None:
            return 0 if self._start else length
        return (epochs or 0) * length

    def step(self, epoch: int, position: int) -> int:
        """For ModelCheckpoint's file names, which count from 1 whatever the log does, and come late."""
        self._saved_reach = max(self._saved_reach, position)
        if self.epoch_length != _COUNTS_ON:
            self.epoch_length = max(self.epoch_length, position)
        return max(0, epoch - 1) * max(self.epoch_length, self._saved_reach) + position

    def logged(self, epoch: int | None, position: int, length: int | None = None) -> int:
        """For a line of the log."""
        self._from_zero |= position == 0
        reach, before = position + self._from_zero, self._start + self._position
        if epoch is None:
            if position < self._position:
                self._start += length or self._reach
            self._starts[None] = self._start
        else:
            if self.first_epoch is None:
                self.first_epoch = min(epoch, 1)
            if epoch not in self._starts:
                self._start = self._starts[epoch] = self._start_of(epoch - self.first_epoch, reach, length)
            if self.epoch_length != _COUNTS_ON:
                self.epoch_length = max(self.epoch_length, length or reach)
        self._position, self._reach = position, max(self._reach, reach)
        step = self._starts[epoch] + position
        if step != before:
            self._interval = step - before if not self._intervals or step - before == self._interval else 0
            self._intervals += 1
        return step

    def _start_of(self, epochs_before: int, reach: int, length: int | None) -> int:
        if epochs_before <= 0:
            return 0
        if self._starts:
            counts_on = not self._start and reach > self._reach
        else:
            counts_on = self.epoch_length == _COUNTS_ON or (not length and reach > self.epoch_length > 0)
        if counts_on:
            self.epoch_length = _COUNTS_ON
            return 0
        if self.epoch_length == _COUNTS_ON:  # a sparse log only looked so
            self.epoch_length = self._reach
        if not length and not self._from_zero and self._intervals > 1 and reach < self._interval:
            # LossMonitor(10) prints 10, 20, 30 and then 1 if an epoch has 39 steps.
            implied, rest = divmod(self._start + self._position + self._interval - reach, epochs_before)
            if not rest:
                self.epoch_length = max(self.epoch_length, implied)
        return max(epochs_before * (length or self.epoch_length), self._start + self._position)
