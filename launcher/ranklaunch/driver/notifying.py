"""Running the spec's `notify` command. Nothing that it does can harm the run."""

import asyncio
import contextlib
import json
import tempfile
from collections.abc import Mapping
from typing import Any

from ranklaunch.agent.ranks.process import run_to_end
from ranklaunch.driver.recorder import Recorder
from ranklaunch.errors import LaunchError
from ranklaunch.plan.environment import scrubbed
from ranklaunch.spec.model import JobSpec

LIMIT_SECONDS = 30.0
_SHOWN_OUTPUT = 300  # characters


class Notifier:
    def __init__(self, spec: JobSpec, env: Mapping[str, str], recorder: Recorder) -> None:
        self._spec, self._env, self._recorder = spec, scrubbed(env), recorder
        self._running: set[asyncio.Future[None]] = set()
        self._turn = asyncio.Lock()  # so that the end is told last

    def tell(self, event: str, cause: Mapping[str, Any] | None) -> None:
        """With the status as it is now. `event` is `restart`, or the state in which the run has ended."""
        if not (command := self._spec.notify):
            return
        self._recorder.write_status()
        status: dict[str, Any] = dict(self._recorder.status)
        outcome = {key: status[key] for key in ("state", "exit_code", "cause")}  # even if the disk refused it
        with contextlib.suppress(OSError, LaunchError):
            status = self._recorder.writer.run.status() | outcome
        words = f"{status.get('id', self._spec.name)}: {event}" + (f": {cause['message']}" if cause else "")
        env = self._env | {"LAUNCH_EVENT": event, "LAUNCH_MESSAGE": words.replace("\0", "")[:2000]}
        argv = ["bash", "-c", command] if isinstance(command, str) else command
        self._running.add(task := asyncio.ensure_future(self._run(argv, env, json.dumps(status))))
        task.add_done_callback(self._running.discard)

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    async def _run(self, argv: list[str], env: Mapping[str, str], status: str) -> None:
        try:
            async with self._turn:
                with tempfile.NamedTemporaryFile("w", prefix="ranklaunch-status-") as file:
                    print(status, file=file, flush=True)
                    fed = ["bash", "-c", 'exec "$@" <"$0"', file.name, *argv]
                    code, output = await run_to_end(fed, env, self._spec.workdir, LIMIT_SECONDS)
        except OSError as error:
            return self._recorder.warn(f"notify could not be run: {error}")
        if code != 0:
            how = f"was killed after {LIMIT_SECONDS:g} s" if code is None else f"failed with exit code {code}"
            said = self._recorder.secrets.hide(output).strip()[-_SHOWN_OUTPUT:]
            self._recorder.warn(f"notify {how}" + (f": {said}" if said else ""))
