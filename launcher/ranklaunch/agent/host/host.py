"""The work that an agent does on its machine, apart from running ranks."""

import os
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from ranklaunch import files
from ranklaunch.agent.checkpoints import node_saves
from ranklaunch.agent.checkpoints.folders import FolderWatch
from ranklaunch.agent.host import cards, preparation, rescue
from ranklaunch.agent.host.claims import Claims
from ranklaunch.agent.host.input_cache import CacheEntry
from ranklaunch.agent.host.private_folder import PrivateFolder
from ranklaunch.agent.host.scratch import Scratch, lasting_folder
from ranklaunch.agent.host.usage import ProcessMeter
from ranklaunch.agent.ranks.process import run_to_end
from ranklaunch.agent.warm_start.standby import Standby, confinement
from ranklaunch.wire import requests as rq
from ranklaunch.wire.events import Usage
from ranklaunch.wire.messages import R, Request
from ranklaunch.wire.orders import OutputsOrder, ProcessOrder

Meter = Callable[[list[int]], dict[int, Usage]]


class Host:
    folders: FolderWatch | None = None
    _ends_of_commands = 0

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.claims = scratch, Claims()
        self._standby = Standby(scratch)
        self._private_folders: defaultdict[int, PrivateFolder] = defaultdict(PrivateFolder)  # by rank
        self._environment = preparation.inherited_environment()
        self._remove_scratch = Scratch(scratch).close

    def serve(self, request: rq.HostRequest[R]) -> object:
        match request:
            case rq.Describe():
                return request.reply(self._facts())
            case rq.SurveyCards(device, env):
                return request.reply(cards.ascend_cards(env) if device == "ascend" else cards.gpu_cards(env))
            case rq.FindCardAddresses(hccn_conf, physical_ids, env):
                return request.reply(cards.card_addresses(hccn_conf, physical_ids, env))
            case rq.ClaimCards(device, ids):
                return request.reply(self.claims.take_cards(device, ids))
            case rq.ClaimPorts(ports):
                return request.reply(self.claims.take_ports(ports))
            case rq.EnsureStandby(order):
                return request.reply(self._standby.ensure(order))
            case rq.OpenInput(key, env):
                self._input = CacheEntry(key, env)
                return request.reply((str(self._input.folder), self._input.folder.is_dir()))
            case rq.WriteInput(pieces):
                return self._input.write(pieces) if pieces else self._input.commit()
            case rq.ListOutputs(rank, room):
                return request.reply(self._list_outputs(rank, room))
            case rq.RescueTheRest(collected):
                rescue.carry_out(self.scratch, collected)
                return request.reply(os.path.exists(self._rescue_folder))
            case rq.KeepCheckpoint(folder, rank, step):
                return rescue.keep_checkpoint(folder, self._rescue_folder, rank, step)
            case rq.ListSaves(ranks):
                return request.reply(node_saves.common_steps(self.scratch, ranks))
            case rq.KeepOnlySave(ranks, step):
                return node_saves.keep_only(self.scratch, ranks, step)
            case rq.DescribeFolder(folder):
                return request.reply(files.describe_folder(Path(folder)))
            case rq.WatchFolders(order):
                self.folders = FolderWatch(order)
                return None
            case rq.LookAtFolders() if self.folders:
                return request.reply(self.folders.look())
            case rq.OfferSave(save, names) if self.folders:
                return request.reply(self.folders.offer(save, names))
            case rq.MoveAside(folder, names, attempt) if self.folders:
                return request.reply(self.folders.move_aside(folder, names, attempt))
            case rq.MakeRoom(home, wanted, attempt) if self.folders:
                return request.reply(self.folders.make_room(home, wanted, attempt))
        return serve_files(request)

    async def prepare(self, request: rq.Prepare) -> rq.Prepared:
        left = (
            await preparation.run_setup(request, self.scratch) if request.setup else rq.Prepared(request.env)
        )
        if left.problem:
            return left
        paths = request.env.get("PATH", ""), left.env.get("PATH", "")
        python = preparation.choose_python(request.python, *paths, request.launchers_python)
        folder = preparation.folder_with_python(python, self.scratch)
        return rq.Prepared(left.env, left.failed_lines, python=python, python_folder=folder)

    async def run(self, request: rq.RunCommand) -> str:
        ends, cwd = self._ends_of_commands, str(self.scratch)
        running = run_to_end(
            request.argv, request.env, cwd, request.seconds, lambda: self._ends_of_commands > ends
        )
        return (await running)[1]

    def end_commands(self) -> None:
        self._ends_of_commands += 1

    def plan_rescue(self, folder: str, outputs: Mapping[int, OutputsOrder]) -> None:
        self._rescue_folder, self._outputs = folder, outputs
        rescue.write_plan(self.scratch, folder, outputs)

    def make_folders(self, order: ProcessOrder) -> None:
        if order.likeness_of:
            self._private_folders[order.rank].fill(Path(order.likeness_of), Path(order.cwd), order)
        if order.rank in self._outputs:
            Path(self._outputs[order.rank]["folder"]).mkdir(parents=True, exist_ok=True)

    def meters(self, device: str, env: Mapping[str, str]) -> tuple[Meter, Meter]:
        """For processes by pid, and for cards by physical id."""
        return ProcessMeter().read, cards.CardMeter(device, env).read

    def leave(self) -> None:
        os._exit(1)  # the ranks' actors follow, and the janitor clears up

    def close(self) -> None:
        self._standby.close()
        self.claims.release_all()
        for folder in self._private_folders.values():
            folder.clear()
        self._remove_scratch()

    def _facts(self) -> rq.NodeFacts:
        return rq.NodeFacts(
            host=socket.gethostname(),
            pid=os.getpid(),
            scratch=str(self.scratch),
            free_bytes=shutil.disk_usage(self.scratch).free,
            lasting_folder=lasting_folder(),
            cpus=sorted(os.sched_getaffinity(0)),
            confinement=confinement(),
            environment=self._environment,
            clock=time.time(),
        )

    def _list_outputs(self, rank: int, room: float) -> rq.Listing:
        is_copy = self._private_folders[rank].is_untouched_copy
        new = [(path, name) for path, name in rescue.outputs(self._outputs[rank]) if not is_copy(path)]
        plain = [(path, name) for path, name in new if not path.is_symlink()]
        covered = {above for path, _ in plain for above in (path.resolve(), *path.resolve().parents)}
        links = [(name, os.path.realpath(path)) for path, name in new if path.is_symlink()]
        elsewhere = [f"{name} -> {target}" for name, target in links if Path(target) not in covered]
        return rq.Listing(*files.describe_all(plain, room), elsewhere)


def serve_files(request: Request[R]) -> object:
    """These need no agent, so the driver can serve them on its own machine."""
    match request:
        case rq.Read(path, offset, size):
            return request.reply(files.read_at(path, offset, size))
        case rq.ReadWhole(wanted):
            return request.reply([files.read_at(path, 0, size) for path, size in wanted])
        case rq.Write(path, offset, data):
            files.write_at(Path(path), offset, data)
        case rq.Unpack(archive, folder):
            files.unpack(Path(archive), Path(folder))
            os.unlink(archive)
        case rq.Remove(paths):
            for one in map(Path, paths):
                shutil.rmtree(one, ignore_errors=True) if one.is_dir() else one.unlink(missing_ok=True)
        case rq.FirstExisting(paths):
            return request.reply(next(filter(os.path.exists, paths), None))
        case rq.ListRescued(scratch, folder, room):
            return request.reply(rescue.rescued(scratch, folder, room))
        case rq.RemoveRescued(folder):
            rescue.remove(folder)
        case _:
            raise NotImplementedError(request)
    return None
