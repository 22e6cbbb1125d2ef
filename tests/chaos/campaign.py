"""Faults on a real job, which must end with the bits of an undisturbed one."""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from strikes import (
    ACTIONS,
    BALLAST,
    DAMAGES,
    MOMENTS,
    ON_RAY,
    ON_STORAGE,
    Fault,
    LiveAttempt,
    events_of,
    release_the_store,
)
from struck_jobs import INTERVAL, KINDS, Job, hashes

from harness import Project, is_alive, wait_until
from ranklaunch_worker.checkpoints import BACKLOG

CAUSES = {"kill actor": "actor_lost", "kill agent": "actor_lost", "freeze rank": "hang"}
CAUSES |= dict.fromkeys(ON_RAY, "ray_lost")
ENDS = {"kill driver": (-9, "lost"), "fill the disk": (1, "failed")}


def seeded_jobs(count, per_job, seed):
    """Yields a kind of job and its faults. Every kind of fault comes once before any comes again."""
    generator, waiting = random.Random(seed), []
    every_fault = [(action, moment) for action in (*ACTIONS, *ON_RAY) for moment in MOMENTS]
    every_fault += [(damage, "mid-step") for damage in (*DAMAGES, *ON_STORAGE)]
    for first, kind in zip(range(0, count, per_job), itertools.cycle(KINDS)):
        faults = []
        while len(faults) < min(per_job, count - first):
            # These wait for the run folder's next checkpoints, which `auto` brings too rarely.
            fitting = (
                (action, moment)
                for action, moment in waiting
                if not (kind.is_auto and (moment == "mid-transfer" or action in (*DAMAGES, *ON_STORAGE)))
            )
            if fault := next(fitting, None):
                waiting.remove(fault)
                faults.append(Fault(*fault, generator.randrange(2), generator.random()))
            else:
                waiting += generator.sample(every_fault, len(every_fault))
        yield kind, faults


class Campaign:
    def __init__(self, project, faults_per_job, kind=KINDS[0]):
        self._project, self._job = project, Job(project, kind, faults_per_job)

    def survive(self, run, faults):
        """Strikes one attempt after another. Yields a line for each fault, once it has been judged."""
        project = self._project
        driver = project.start(self._job.spec, "--run-dir", run)
        wait_until((project.folder / run / "events.jsonl").exists, "the run began")
        attempt = LiveAttempt(project, run, driver, 1)
        strikes = []
        for number, fault in enumerate(faults, 2):
            strikes.append(strike := attempt.strike(fault))
            if fault.ends_the_driver:
                self._see_it_end(run, driver, fault)
                driver = project.start("resume", run)
                wait_until(lambda: self._stored_status(run)["attempts"] == number, "it resumed")  # noqa: B023
            attempt = LiveAttempt(project, run, driver, number)
            self._check_outputs(run, strikes)
            self._job.check_weights(run)
            yield self._judge(run, strike)
        project.finish(driver)
        assert project.processes() == [], "processes were left"
        assert project.status(run)["replicas"] == "identical"
        self._job.check_end(run)
        self._check_outputs(run, strikes)
        self._check_mirror(run)
        assert list(project.temp.iterdir()) == [], "files were left on the node"

    def _see_it_end(self, run, driver, fault):
        project, (code, state) = self._project, ENDS.get(fault.action, (143, "stopped"))
        if fault.action == "slow the store":
            status = self._stored_status(run)
            url = f"file://{status['mirror']}"
            assert project.status(url)["state"] == "running"
            assert "is still running" in project.launch("resume", url, code=2).stderr
            release_the_store(status)
        project.finish(driver, code)
        wait_until(lambda: not project.processes(), "nothing is left")
        status = project.status(run)
        assert status["state"] == state
        if fault.action == "fill the disk":
            assert status["cause"]["kind"] == "disk_full", status["cause"]
            (project.folder / run).with_name(BALLAST).unlink()
        elif state == "stopped":
            self._check_mirror(run)

    def _check_outputs(self, run, strikes):
        """Every file of every attempt so far, and each version of the one that they all rewrite."""
        for folder in (self._project.folder / run / "outputs" / f"rank-{rank}" for rank in range(2)):
            for strike in strikes:
                assert (folder / f"of-attempt-{strike.attempt}").read_bytes() == strike.outputs
            versions = sorted(file.read_bytes() for file in folder.glob("rewritten*"))
            assert versions == sorted(strike.outputs for strike in strikes), "a version of an output was lost"
            assert (folder / "rewritten").read_bytes() == strikes[-1].outputs

    def _check_mirror(self, run):
        own, mirror = self._project.folder / run, Path(self._stored_status(run)["mirror"])
        expected = hashes(own)
        # Its copy of a later step, which was damaged here, stays until the run has passed that step.
        held = {
            step: files
            for step, files in hashes(mirror).items()
            if int(step) <= max(map(int, expected), default=0)
        }
        assert held == expected, "the mirror has other checkpoints than the run"
        for file in filter(Path.is_file, own.glob("outputs/**/*")):
            assert (mirror / file.relative_to(own)).read_bytes() == file.read_bytes()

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
        assert self._job.kind.is_auto or repeated <= INTERVAL * (1 + BACKLOG), (
            f"{repeated} steps are repeated"
        )
        if fault.action in ("terminate driver", "slow the store"):
            assert repeated == 0, "a clean stop lost work"

        named = "resumed"
        if not fault.ends_the_driver:
            [verdict] = [e for e in events if e["kind"] == "restart" and e["attempt"] == strike.attempt]
            is_no_ranks = fault.action in ("kill scheduler", "kill agent", *ON_RAY)
            expected = CAUSES.get(fault.action, "signal"), None if is_no_ranks else fault.rank
            assert (verdict["cause"]["kind"], verdict["cause"]["rank"]) == expected, verdict["cause"]
            named = f"named after {verdict['time'] - strike.time:.1f} s"
        return f"{fault.action:<20}{fault.moment:<14}{strike.proof:<28}{repeated:>3} steps repeated; {named}"

    def _stored_status(self, run):
        return json.loads((self._project.folder / run / "status.json").read_text())


def main():
    import unattended  # which needs the test hosts on the search path

    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=72, help="how many in all")
    parser.add_argument("--per-job", type=int, default=12, help="how many strike one job, one after another")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--unattended",
        type=int,
        default=2 if shutil.which("slurmctld", path="/usr/sbin") and "CHAOS_IS_ROOT" in os.environ else 0,
        help="how many jobs go to Slurm afterwards; they need root and scripts/setup-cluster-tests",
    )
    args = parser.parse_args()
    project = Project(Path(tempfile.mkdtemp(prefix="chaos-")))
    print(f"seed {args.seed}; the run folders stay in {project.folder}", file=sys.stderr)
    disk = project.folder / "disk"  # small enough to fill; scripts/chaos has made the mount our own
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", disk], check=True)
    try:
        campaigns = {}
        for number, (kind, faults) in enumerate(seeded_jobs(args.faults, args.per_job, args.seed), 1):
            print(f"job {number}: {kind}", flush=True)
            campaigns[kind] = campaigns.get(kind) or Campaign(project, args.per_job, kind)
            for line in campaigns[kind].survive(f"disk/job-{number}", faults):
                print(line, flush=True)
            print(
                "the job ended bit-identical to the undisturbed one, with all outputs, and left nothing",
                flush=True,
            )
            shutil.move(disk / f"job-{number}", project.folder)
        for number in range(args.unattended):
            print(f"submitted job {number + 1}: {KINDS[1 + number % 2]}", flush=True)
            for line in unattended.survive(project, args.seed + number, is_loop=bool(number % 2)):
                print(line, flush=True)
            print("the job ended by itself, bit-identical to the run under msrun", flush=True)
    finally:
        project.close()
        shutil.copytree(disk, project.folder, ignore=shutil.ignore_patterns(BALLAST), dirs_exist_ok=True)
    count = args.faults + args.unattended * len(unattended.FAULTS)
    print(f"{count} of {count} faults survived")


if __name__ == "__main__":
    main()
