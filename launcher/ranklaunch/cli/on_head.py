"""What a submitted job runs on the Ray head: the driver, or the answer to one question about a run."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from ranklaunch.errors import InputError, LaunchError
from ranklaunch.store.run import RunFolder
from ranklaunch.store.runs import runs_root
from ranklaunch.submit import excerpts, frames

_DRIVER_NEEDS = {
    "pydantic": "pydantic",
    "yaml": "pyyaml",
    "click": "click",
    "psutil": "psutil",
    "pathspec": "pathspec",
    "fsspec": "fsspec",
}
_OLD_ANSWER_SECONDS = 900


def main(package: str) -> None:
    # Ray evicts a job's working folder, so runs live elsewhere.
    os.environ.setdefault("LAUNCH_RUNS_DIR", "~/.ranklaunch/runs")
    decoded = frames.decode(os.environ.pop(frames.QUESTION_VARIABLE, ""))
    question = decoded[0] if decoded else {}
    if sys.argv[1] == "answer":
        try:
            answer = _answer(question, Path(package))
        except LaunchError as error:
            answer = {"problem": str(error), "exit_code": error.exit_code}, b""
        print(frames.framed(answer[0] | {"expired": _remove_old_answers()}, answer[1]), flush=True)
        return
    try:
        _drive(sys.argv[1], question, Path(package))
    except LaunchError as error:
        print(f"launch: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _answer(question: dict[str, Any], package: Path) -> tuple[dict[str, Any], bytes]:
    if question["about"] == "readiness":
        _check_dependencies()
        from ranklaunch.api import clusters, jobs

        jobs.check_stores(clusters.delivered_spec(package))
        return {}, b""
    run = RunFolder(runs_root() / Path(question["id"]).name)
    if question["about"] == "files":
        return excerpts.cut(run, question["wanted"], question["have"]) if run.is_run() else ({}, b"")
    if question["about"] == "request":
        return {"name": run.request(question["kind"], question["text"]) if run.is_run() else None}, b""
    if not run.is_run():
        raise InputError("the job never started, so there is nothing to resume. Submit it again.")
    from ranklaunch.api.jobs import spec_to_resume

    return {
        "stop_seconds": spec_to_resume(run, question["overrides"], question["start_over"]).timeouts.stop
    }, b""


def _drive(action: str, question: dict[str, Any], package: Path) -> None:
    _check_dependencies()
    from ranklaunch.api import clusters, jobs
    from ranklaunch.cli import options
    from ranklaunch.cli.run import start
    from ranklaunch.cluster.interface import Target

    target = Target(os.environ["RAY_ADDRESS"], nodes_may_come=action == "run-when-nodes-come")
    _keep_the_package_to_ourselves(package)
    if action == "resume":
        run = RunFolder(runs_root() / question["id"])
        job = jobs.resumed_job(run, target, question["overrides"], question["start_over"])
    else:
        delivered = clusters.delivered_job(package, target, options.remark)
        if isinstance(delivered, RunFolder):
            status = delivered.status()
            options.remark(f"{status['id']} has come again, but it is {status['state']} and needs no driver")
            sys.exit(1 if status["exit_code"] is None else status["exit_code"])
        job = delivered
    job.is_submitted = True
    start(job, detach=False)


def _check_dependencies() -> None:
    if missing := [name for module, name in _DRIVER_NEEDS.items() if not importlib.util.find_spec(module)]:
        raise LaunchError(
            f"its Python lacks what the driver needs. Run there: {sys.executable} -m pip install "
            f"{' '.join(missing)}"
        )


def _keep_the_package_to_ourselves(package: Path) -> None:
    """Else Ray would send it and its secrets to every actor, and ranks would import from it."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(config | {"runtime_env": {}})
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != str(package))


def _remove_old_answers() -> list[str]:
    """Their logs can be large, and outlive their jobs. Returns the jobs' ids, for the asker to delete."""
    removed = []
    with contextlib.suppress(OSError):
        for log in Path(os.readlink("/proc/self/fd/1")).parent.glob(
            f"job-driver-{frames.QUESTION_PREFIX}*.log"
        ):
            if time.time() - log.stat().st_mtime > _OLD_ANSWER_SECONDS:
                log.unlink()
                removed.append(log.stem.removeprefix("job-driver-"))
    return removed
