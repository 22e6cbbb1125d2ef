"""A job on made-up Ascend servers, through the real planner, state machine, recorder and run folder.

Only the nodes and the clock are made up. Each rank reports five values and prints a line at every step.
"""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from ranklaunch.control import events as ev
from ranklaunch.control.machine import Machine, State
from ranklaunch.driver.recorder import Recorder
from ranklaunch.node.cards.card import bare_card
from ranklaunch.plan import binding, cards, environment, placement
from ranklaunch.plan.ranktable import parse_table
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.logs import Source
from ranklaunch.store.writer import RunWriter
from ranklaunch.views.logs import LogReader, Selection

CARDS = 8
_TICKS_A_STEP = 10  # a step takes a second
_STEP_LIMIT = 30
_SPEC = """
run: python train.py
resources: {{device: ascend, nodes: {nodes}, ranks_per_node: {cards}}}
retry: {{max: 1}}
timeouts: {{step: {limit}s}}
checkpoints: {{best: {{metric: loss, mode: min}}}}
"""


class Simulation:
    def __init__(self, folder: Path, world_size: int) -> None:
        folder.mkdir()
        text = _SPEC.format(nodes=world_size // CARDS, cards=CARDS, limit=_STEP_LIMIT)
        (folder / "job.yaml").write_text(text)
        self._spec = load_spec(folder / "job.yaml", [])
        self._ranks = range(world_size)
        self._plan = _plan(self._spec)
        self._machine = Machine(self._spec)
        writer = RunWriter.create(self._spec.name, text, [], folder / "run")
        self.recorder = Recorder(self._spec, writer, lambda f: self._post(ev.Failed(self._attempt, f)))
        self.run = writer.run
        self._now = time.time()
        self._step = 0

    def whole_job(self, steps: int) -> dict[str, Any]:
        """It hangs halfway, is restarted, and succeeds. Returns the last status."""
        self.start()
        self.train(steps // 2)
        self.hang()
        self.start()
        self.train(steps - steps // 2)
        return self.finish()

    def start(self) -> None:
        while self._machine.state is not State.STARTING:
            self._tick()
        setting = environment.Attempt(self._attempt, [20000], 61000)
        for planned in self._plan.ranks:
            environment.rank_launch(self._spec, self._plan, planned, setting)
        self.recorder.attempt_started(self._attempt, self._plan, self._ranks, None)
        self._post(ev.Started(self._attempt, len(self._ranks), None))
        self._step = 0
        for rank in self._ranks:
            self.recorder.update_rank(rank, pid=1000 + rank)
            self.recorder.rank_entered(rank, "connecting")
            self._post(ev.EnteredPhase(self._attempt, rank, "connecting"))
            self._post(ev.Joined(self._attempt, rank))
            self._post(ev.MadeOptimizer(self._attempt, rank))

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self._step += 1
            for rank in reversed(self._ranks):
                self._report(rank)
            for _ in range(_TICKS_A_STEP):
                self._tick()

    def hang(self) -> None:
        """All wait in a collective for the last rank."""
        self._now += _STEP_LIMIT
        while self._machine.state is State.RUNNING:
            self._tick()
        frames = dict.fromkeys(self._ranks[:-1], ("all_reduce (/lib/mindspore/ops.py:1)",))
        self._post(ev.StacksTaken(self._attempt, frames | {self._ranks[-1]: ("read (train.py:1)",)}, ()))
        for rank in self._ranks:
            self.recorder.rank_entered(rank, "killed")
        self._post(ev.Settled(self._attempt))

    def finish(self) -> dict[str, Any]:
        for rank in self._ranks:
            self._post(ev.Digested(self._attempt, rank, "equal", f"step {self._step}"))
            self.recorder.rank_entered(rank, "waiting")
            self._post(ev.AtBarrier(self._attempt, rank, is_main=True))
        for rank in self._ranks:
            self.recorder.rank_entered(rank, "exited")
            self._post(ev.Exited(self._attempt, rank, None))
        self._post(ev.Settled(self._attempt))
        self.recorder.writer.close()
        return self.run.status()

    def logged_lines(self) -> int:
        """Read back, merged by time, as the console does."""
        return sum(block.data.count(b"\n") for block in LogReader(self.run, Selection()).new_blocks(True))

    @property
    def _attempt(self) -> int:
        return self._machine.attempt

    def _report(self, rank: int) -> None:
        step, jitter = self._step, (rank + self._step) % 7 / 1000
        values = {"loss": 1 / step + jitter, "reader_cost": jitter, "compute_cost": 0.8 + jitter}
        values |= {"batch_cost": 1 + jitter, "ips": 256 - jitter}
        self.recorder.add_metrics(self._attempt, rank, [(self._now, step, values)])
        self._post(ev.Stepped(self._attempt, rank, step))
        self.recorder.add_log(Source(self._attempt, rank, "stdout"), self._now, b"step %d is done\n" % step)
        self._post(ev.Printed(self._attempt, rank))

    def _tick(self) -> None:
        self._now += 1 / _TICKS_A_STEP
        self._post(ev.Tick())
        self.recorder.flush(self._now)

    def _post(self, event: ev.Event) -> None:
        for action in self._machine.handle(event, self._now):
            match action:
                case ev.StartAttempt(number):
                    self.recorder.attempt_ordered(number)
                case ev.EndAttempt():
                    self.recorder.attempt_ending()
                case ev.Tell(text):
                    self.recorder.warn(text)
                case ev.Restart():
                    self.recorder.restarting(action)
                case ev.Finish():
                    self.recorder.finish(action)


def _plan(spec: JobSpec) -> binding.Plan:
    """With a generated rank table, which is then read and matched to the nodes as a user's would be."""
    counts = placement.ranks_by_node(spec, None, 1)
    offers = [
        placement.Offer(
            f"{n:056x}", f"host-{n}", f"10.0.{n // 200}.{n % 200 + 1}", {"CPU": 192, "NPU": CARDS}
        )
        for n in range(len(counts))
    ]
    nodes = [_node(number, offer) for number, offer in enumerate(offers)]
    table = parse_table(binding.bind(spec, "ascend", nodes).table or "", "the generated table")
    for given in (None, table):
        if placement.placeable(placement.bundles(spec, "ascend", counts, offers, given)) < len(counts):
            raise RuntimeError("the gang was not placed")
    return binding.bind(spec, "ascend", [nodes[i] for i in binding.match_servers(table, nodes)], table)


def _node(number: int, offer: placement.Offer) -> binding.Node:
    found = [bare_card(card, card) for card in range(CARDS)]
    for card in found:
        card["chip"] = "910B"
    inventory = cards.inventory(offer.host, "ascend", found, CARDS, None)
    return binding.Node(
        host=offer.host,
        address=offer.address,
        ranks=CARDS,
        cpus=list(range(192)),
        env={f"VARIABLE_{index}": f"value {index} of node {number}" for index in range(60)},
        python="/usr/bin/python",
        python_folder="/usr/bin",
        workdir="/job",
        scratch="/scratch",
        cards={entry: inventory.cards[entry] for entry in inventory.choose(CARDS, several_nodes=True)},
        card_addresses={card: f"10.{card + 1}.{number // 200}.{number % 200 + 1}" for card in range(CARDS)},
    )
