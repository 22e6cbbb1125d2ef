"""A run folder written as a driver would write it, and the real commands to read it."""

import hashlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from ranklaunch.cli.main import main
from ranklaunch.store.checkpoints import StoredFile
from ranklaunch.store.logs import Source
from ranklaunch.store.writer import RunWriter


class WrittenRun:
    def __init__(self, folder, ranks=2, overrides=()):
        self.writer = RunWriter.create("job", "run: x\n", list(overrides), folder)
        self.run, self.path, self._time = self.writer.run, self.writer.run.path, 1e9
        row = {"host": "node-a", "pid": 100, "phase": "training", "step": 40}
        self.update(state="running", attempts=1, ranks=[row | {"rank": n, "device": n} for n in range(ranks)])

    def update(self, **fields):
        self.writer.write_status(self.run.stored_status() | fields)

    def log(self, data, rank=0, stream="stdout", attempt=1):
        self._time += 1
        self.writer.add_log(Source(attempt, rank, stream), self._time, data)

    def checkpoint(self, step, contents, parts=0):
        incoming, files = self.run.checkpoints.incoming("new"), []
        for name, data in contents.items():
            (incoming / name).parent.mkdir(parents=True, exist_ok=True)
            (incoming / name).write_bytes(data)
            files.append(StoredFile(name, len(data), hashlib.sha256(data).hexdigest()))
        self.run.checkpoints.commit(incoming, files, {"step": step, "attempt": 1, "parts": parts}, False)
        return self.path / "checkpoints" / str(step)

    def end(self, **fields):
        self.update(**{"state": "succeeded", "exit_code": 0} | fields)
        self.writer.close()


class Result(NamedTuple):
    code: int
    raw: bytes
    err: str

    @property
    def out(self):
        assert self.code == 0, self.err
        return self.raw.decode()


def launch(*args):
    """In this process, so an error that would be a traceback fails the test."""
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with mock.patch.multiple(sys, argv=["launch", *map(str, args)], stdout=out, stderr=err):
        try:
            main()
            code = 0
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.buffer.getvalue(), err.buffer.getvalue().decode())
