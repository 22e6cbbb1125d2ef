"""Faults on a real job, which must end with the bits of an undisturbed one."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from strikes import ACTIONS, DAMAGES, MOMENTS, Fault, LiveAttempt, events_of

from harness import Project, is_alive, wait_until
from ranklaunch_worker.checkpoints import BACKLOG

INTERVAL = 8
STEPS_PER_FAULT = 30
STEP_LIMIT = 6
START_LIMIT = 40
CAUSES = {"kill actor": "actor_lost", "freeze rank": "hang"}


def seeded_faults(count, seed):
    """Every kind once before any kind comes again."""
    generator, kinds = random.Random(seed), []
    while len(kinds) < count:
        every_kind = [(action, moment) for action in ACTIONS for moment in MOMENTS]
        every_kind += [(damage, "mid-step") for damage in DAMAGES]
        kinds += generator.sample(every_kind, len(every_kind))
    return [Fault(*kind, generator.randrange(2), generator.random()) for kind in kinds[:count]]


class Campaign:
    def __init__(self, project, faults_per_job):
        self._project = project
        net = {"width": 512, "batch_norm": True, "dropout": 0.2, "lr": 0.02}
        self._spec = project.spec(
            recipe="digits",
            params=net | {"steps": STEPS_PER_FAULT * (faults_per_job + 1), "checkpoint_every": INTERVAL},
            retry={"max": faults_per_job, "without_progress": faults_per_job + 1, "backoff": "0.1s"},
            timeouts={"step": STEP_LIMIT, "start": START_LIMIT},
        )
        project.launch(self._spec, "--run-dir", "undisturbed")
        self._expected = self._last_checkpoint("undisturbed")

    def survive(self, run, faults):
        """Strikes one attempt after another. Yields a line for each fault, once it has been judged."""
        project = self._project
        driver = project.start(self._spec, "--run-dir", run)
        wait_until((project.folder / run / "events.jsonl").exists, "the run began")
        attempt = LiveAttempt(project, run, driver, 1)
        for number, fault in enumerate(faults, 2):
            strike = attempt.strike(fault)
            if fault.ends_the_driver:
                was_killed = fault.action == "kill driver"
                project.finish(driver, -9 if was_killed else 143)
                wait_until(lambda: not project.processes(), "nothing is left")
                assert project.status(run)["state"] == ("lost" if was_killed else "stopped")
                driver = project.start("resume", run)
                wait_until(lambda: self._stored_status(run)["attempts"] == number, "it resumed")  # noqa: B023
            attempt = LiveAttempt(project, run, driver, number)
            yield self._judge(run, strike)
        project.finish(driver)
        assert project.processes() == [], "processes were left"
        assert project.status(run)["replicas"] == "identical"
        assert self._last_checkpoint(run) == self._expected, "the end differs from the undisturbed run's"

    def _judge(self, run, strike):
        fault, events = strike.fault, events_of(self._project.folder / run)
        assert not any(map(is_alive, strike.processes)), "a process of the struck attempt is left"

        [restart] = [e for e in events if e["kind"] == "attempt" and e["attempt"] == strike.attempt + 1]
        from_step = restart["from_step"] or 0
        if fault.action in DAMAGES:
            assert from_step == strike.committed[-2], "it did not go back to the checkpoint before"
            assert any(f"step {strike.committed[-1]} is damaged" in e.get("text", "") for e in events)
        else:
            assert from_step >= max(strike.committed, default=0), "a committed checkpoint was lost"

        metrics = self._project.folder / run / "metrics" / f"attempt-{strike.attempt}.jsonl"
        lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
        repeated = max(0, max((json.loads(line)["step"] for line in lines), default=0) - from_step)
        assert repeated <= INTERVAL * (1 + BACKLOG), f"{repeated} steps are repeated"
        if fault.action == "terminate driver":
            assert repeated == 0, "a clean stop lost work"

        named = "resumed"
        if not fault.ends_the_driver:
            [verdict] = [e for e in events if e["kind"] == "restart" and e["attempt"] == strike.attempt]
            expected = CAUSES.get(fault.action, "signal"), None if "scheduler" in fault.action else fault.rank
            assert (verdict["cause"]["kind"], verdict["cause"]["rank"]) == expected, verdict["cause"]
            named = f"named after {verdict['time'] - strike.time:.1f} s"
        return f"{fault.action:<20}{fault.moment:<14}{strike.proof:<28}{repeated:>3} steps repeated; {named}"

    def _stored_status(self, run):
        return json.loads((self._project.folder / run / "status.json").read_text())

    def _last_checkpoint(self, run):
        folder = Path(self._project.status(run)["checkpoints"][-1]["path"])
        return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "manifest.json"}


def main():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=44, help="how many in all")
    parser.add_argument("--per-job", type=int, default=11, help="how many strike one job, one after another")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    faults = seeded_faults(args.faults, args.seed)
    project = Project(Path(tempfile.mkdtemp(prefix="chaos-")))
    print(f"seed {args.seed}; the run folders stay in {project.folder}", file=sys.stderr)
    try:
        campaign = Campaign(project, args.per_job)
        for first in range(0, len(faults), args.per_job):
            for line in campaign.survive(
                f"job-{first // args.per_job + 1}", faults[first : first + args.per_job]
            ):
                print(line, flush=True)
            print("the job ended bit-identical to the undisturbed one, and left no process", flush=True)
    finally:
        project.close()
    print(f"{len(faults)} of {len(faults)} faults survived")


if __name__ == "__main__":
    main()
