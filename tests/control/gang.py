"""A state machine with ranks that do as a test says."""

from ranklaunch.control import events as ev
from ranklaunch.control.failures import Failure
from ranklaunch.control.machine import Machine
from ranklaunch.spec.model import JobSpec

END = [ev.EndAttempt()]
FULL_DISK = Failure("disk_full", "the driver's disk is full", 9, retry=False)


class Gang:
    """A started attempt, with a clock."""

    def __init__(self, size=2, from_step=None, **fields):
        spec = JobSpec.model_validate(fields if "recipe" in fields else {"run": "train", **fields})
        self.machine, self.size, self.now = Machine(spec), size, 0.0
        self.start(from_step=from_step)

    def start(self, after=0.0, from_step=None):
        assert self.wait(after) == [ev.StartAttempt(self.machine.attempt)]
        self.send(ev.Started, self.size, from_step)

    def send(self, kind, *fields):
        return self.machine.handle(kind(self.machine.attempt, *fields), self.now)

    def each(self, kind, *fields):
        return [action for rank in range(self.size) for action in self.send(kind, rank, *fields)]

    def wait(self, seconds):
        self.now += seconds
        return self.machine.handle(ev.Tick(), self.now)

    def stop(self, code=143, at_once=False):
        return self.machine.handle(ev.StopRequested(code, at_once), self.now)

    def steps(self, count, every):
        for step in range(1, count + 1):
            assert self.wait(every) == []
            self.each(ev.Stepped, step)

    def fail(self, rank=0, kind="exception", **fields):
        return self.send(ev.Exited, rank, Failure(kind, "boom", self.now, rank, **fields))

    def crash(self, **fields):
        self.fail(**fields)
        self.wait(1)
        return self.settle()

    def settle(self):
        return self.send(ev.Settled)[-1]

    def hangs_after(self, seconds):
        return self.wait(seconds - 1) == [] and self.wait(2) == [ev.TakeStacks()]
