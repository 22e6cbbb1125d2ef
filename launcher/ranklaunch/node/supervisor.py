"""What the driver can ask of one actor. The first actor on a node also acts for the node."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import time
from pathlib import Path
from typing import Any

from ranklaunch.node import cards, files, preparation, rescue, stacks, standby
from ranklaunch.node.claims import Claims
from ranklaunch.node.input_cache import CacheEntry
from ranklaunch.node.orders import OutputsOrder, ProcessOrder, SetupOrder, StandbyOrder
from ranklaunch.node.process import run_to_end
from ranklaunch.node.scratch import Scratch, lasting_folder
from ranklaunch.node.spool import GATHER_SECONDS, Spool
from ranklaunch.node.supervision import Supervision
from ranklaunch.node.usage import ProcessMeter
from ranklaunch.node.watch import CheckpointWatch

POLL_SECONDS = 1.0


class Supervisor:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._events = Spool(scratch / "events.spool")
        self._logs = Spool(scratch / "logs.spool")
        self._claims = Claims()
        self._standby = standby.Standby(scratch)
        self._running: dict[int, Supervision] = {}  # by rank; the scheduler has one too
        self._private_folder = files.PrivateFolder()
        self._process_meter = ProcessMeter()
        self._card_meter: cards.CardMeter | None = None
        self._blocks_hashed = 0
        self._last_poll = time.monotonic()
        self._lease: asyncio.Future[None] | None = None
        self._remove_scratch = Scratch(scratch).close

    # The node

    async def describe(self) -> dict[str, Any]:
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "scratch": str(self._scratch),
            "lasting_folder": lasting_folder(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "confinement": standby.confinement(),
            "environment": preparation.inherited_environment(),
        }

    async def clock(self) -> float:
        return time.time()

    async def free_bytes(self) -> int:
        return shutil.disk_usage(self._scratch).free

    async def prepare(self, order: SetupOrder) -> dict[str, Any]:
        before = env = order["env"]
        failed: list[str] = []
        if order["setup"]:
            env, failed, problem = await preparation.run_setup(
                order["setup"], env, order["workdir"], self._scratch, order["seconds"]
            )
            if problem:
                return {"env": env, "problem": problem}
        paths = before.get("PATH", ""), env.get("PATH", "")
        python = preparation.choose_python(order["python"], *paths, order["launchers_python"])
        folder = preparation.folder_with_python(python, self._scratch)
        return {"env": env, "python": python, "bin": folder, "failed_lines": failed}

    async def survey_cards(self, device: str, env: dict[str, str]) -> list[cards.Card]:
        return await asyncio.to_thread(cards.ascend_cards if device == "ascend" else cards.gpu_cards, env)

    async def card_addresses(
        self, hccn_conf: str, physical_ids: list[int], env: dict[str, str]
    ) -> dict[int, str]:
        return await asyncio.to_thread(cards.card_addresses, hccn_conf, physical_ids, env)

    async def process_usage(self, pids: list[int]) -> dict[int, dict[str, float | None]]:
        return await asyncio.to_thread(self._process_meter.read, pids)

    async def card_usage(self, device: str, env: dict[str, str]) -> dict[int, dict[str, int | None]]:
        self._card_meter = self._card_meter or cards.CardMeter(device, env)
        return await asyncio.to_thread(self._card_meter.read)

    async def claim_cards(self, device: str, ids: list[str]) -> dict[str, str]:
        return self._claims.take_cards(device, ids)

    async def claim_ports(self, ports: list[int]) -> bool:
        return self._claims.take_ports(ports)

    async def ensure_standby(self, order: StandbyOrder) -> dict[str, str]:
        return await asyncio.to_thread(self._standby.ensure, order)

    async def close_standby(self) -> None:
        await asyncio.to_thread(self._standby.close)

    async def run(
        self, argv: list[str], env: dict[str, str], cwd: str, seconds: float
    ) -> tuple[int | None, str]:
        return await run_to_end(argv, env, cwd, seconds)

    # Files

    async def read(self, path: str, offset: int, size: int) -> bytes:
        return await asyncio.to_thread(files.read_at, path, offset, size)

    async def write(self, path: str, offset: int, data: bytes) -> None:
        await asyncio.to_thread(files.write_at, Path(path), offset, data)

    async def unpack(self, archive: str, folder: str) -> None:
        await asyncio.to_thread(files.unpack, Path(archive), Path(folder))
        os.unlink(archive)

    async def exists(self, path: str) -> bool:
        return await asyncio.to_thread(os.path.exists, path)

    async def open_input(self, key: str, env: dict[str, str]) -> tuple[str, bool]:
        """The cache entry's folder, and whether it is already there. The next two calls fill it."""
        self._input = CacheEntry(key, env)
        return str(self._input.folder), self._input.folder.is_dir()

    async def write_input(self, pieces: list[tuple[str, int, bytes]]) -> None:
        await asyncio.to_thread(self._input.write, pieces)

    async def commit_input(self) -> None:
        await asyncio.to_thread(self._input.commit)

    async def remove(self, folder: str) -> None:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def remove_file(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    # Outputs

    async def outputs(
        self, order: OutputsOrder, room: float
    ) -> tuple[list[files.FileEntry], list[str], list[str]]:
        """A rank's outputs, what could not be read, and the links among them that lead elsewhere."""

        def describe() -> tuple[list[files.FileEntry], list[str], list[str]]:
            new = [
                found
                for found in rescue.outputs(order)
                if not self._private_folder.is_untouched_copy(found[0])
            ]
            plain = [(path, name) for path, name in new if not path.is_symlink()]
            covered = {above for path, _ in plain for above in (path.resolve(), *path.resolve().parents)}
            links = [(name, os.path.realpath(path)) for path, name in new if path.is_symlink()]
            elsewhere = [f"{name} -> {target}" for name, target in links if Path(target) not in covered]
            return *files.describe_all(plain, room), elsewhere

        return await asyncio.to_thread(describe)

    async def plan_rescue(self, target: str, orders: dict[int, OutputsOrder]) -> None:
        rescue.write_plan(self._scratch, target, orders)

    async def rescue_the_rest(self, target: str, collected: dict[int, set[str] | None]) -> bool:
        """Whether anything is in the rescue folder."""
        await asyncio.to_thread(rescue.carry_out, self._scratch, collected)
        return os.path.exists(target)

    async def keep_checkpoint(self, folder: str, target: str, rank: int, step: int) -> None:
        await asyncio.to_thread(rescue.keep_checkpoint, folder, target, rank, step)

    async def rescued(self, scratch: str, target: str, room: float) -> rescue.Listing:
        return await asyncio.to_thread(rescue.rescued, scratch, target, room)

    async def remove_rescued(self, target: str) -> None:
        await asyncio.to_thread(rescue.remove, target)

    # Processes

    async def start(self, order: ProcessOrder) -> None:
        if order["mirror"]:
            source, target = Path(order["mirror"]), Path(order["cwd"])
            await asyncio.to_thread(self._private_folder.fill, source, target, order)
        if output_folder := order["env"].get("LAUNCH_OUTPUT_DIR"):
            Path(output_folder).mkdir(parents=True, exist_ok=True)
        watch = None
        if order["watch"]:  # its first scan may be long
            arguments = Path(order["cwd"]), order["watch"], order["skipped"], order["from_step"]
            watch = await asyncio.to_thread(CheckpointWatch, *arguments)
        if order["step_limit"] != "auto":  # or the wait for news would look like a hang
            self._events.gather_seconds = min(GATHER_SECONDS, order["step_limit"] / 10)
        warm = await standby.warm_start(order)
        self._running[order["rank"]] = Supervision(order, self._events, self._logs, watch, warm)

    async def hold(self, rank: int) -> int:
        """How often the rank has called `should_stop`. It passes no further call until `stop_at`."""
        return self._running[rank].channel.hold() if rank in self._running else 0

    async def stop_at(self, rank: int, call: int) -> None:
        if rank in self._running:
            self._running[rank].channel.stop_at(call)

    async def terminate(self, rank: int) -> None:
        if rank in self._running:
            await self._running[rank].terminate()

    async def release(self, rank: int) -> None:
        self._running[rank].release()

    async def stack(self, rank: int) -> dict[str, Any] | None:
        running = self._running.get(rank)
        if running is None or running.pid is None or running.process.gone:
            return None
        return await stacks.stack_of(running.pid, running.channel)

    async def end_attempt(self) -> None:
        """Kill what still runs. The `drained` marks follow the last event and the last log bytes."""
        await asyncio.gather(*(running.kill() for running in self._running.values()))
        self._claims.release_ports()
        self._events.put("drained")
        self._logs.put("drained")

    async def forget_attempt(self) -> None:
        while self._running:
            await self.remove(str(self._running.popitem()[1].channel.folder))

    # The link to the driver

    async def poll_events(self) -> list[Any]:
        self._last_poll = time.monotonic()
        records = await self._events.take(POLL_SECONDS)
        before, self._blocks_hashed = self._blocks_hashed, files.blocks_hashed
        return records if before == self._blocks_hashed else [*records, "busy"]

    async def poll_logs(self) -> list[Any]:
        return await self._logs.take(10 * POLL_SECONDS)  # no sign of life, so it may be slow to say nothing

    async def renew_lease(self) -> None:
        self._last_poll = time.monotonic()

    async def hold_lease(self, seconds: float) -> None:
        """Leave, and so end the ranks, when the driver has not polled for that long."""

        async def watch() -> None:
            while time.monotonic() - self._last_poll < seconds:
                await asyncio.sleep(0.5)
            os._exit(1)

        self._last_poll = time.monotonic()
        self._lease = asyncio.ensure_future(watch())

    async def close(self) -> None:
        await self.end_attempt()
        self._standby.close()
        self._claims.release_all()
        await asyncio.to_thread(self._private_folder.clear)
        await asyncio.to_thread(self._remove_scratch)
