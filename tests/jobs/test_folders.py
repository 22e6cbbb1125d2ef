"""Checkpoints that are folders, in the layouts of well-known trainers."""

import json
import os
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.in_process
TRACKER = "latest_checkpointed_iteration.txt"


def crash_in_the_third_save(project, layout, root="ckpt", **policy):
    """Returns the console, and what rank 1 found after the restart."""
    spec = project.spec(
        "layouts.py",
        run=f"python layouts.py {layout} {root}",
        resume_args="${checkpoint.dir} ${checkpoint.step}",
        framework="none",
        retry={"max": 1},
        checkpoints=policy,
    )
    done = project.launch(spec, "--run-dir", "run")
    return done.stderr, json.loads(project.output(1, "run").splitlines()[-1])


@pytest.mark.parametrize(
    ("layout", "policy", "home", "pointer"),
    [
        ("megatron", {"watch": "ckpt/iter_*"}, "ckpt", (TRACKER, "20")),
        ("deepspeed", {"watch": "ckpt"}, "ckpt", ("latest", "global_step20")),
        ("mindformers", {"watch": "ckpt/rank_*"}, "ckpt", ("rank_0/meta.json", "llm_rank_0-10_2.")),
        ("own", {"watch": "ckpt/*", "done": "COMPLETE"}, "ckpt/save-20", ("COMPLETE", "")),
        ("unmarked", {"watch": "ckpt/checkpoint-*/*"}, "ckpt/checkpoint-20", ("part0", "whole")),
    ],
)
def test_a_slow_shard_never_comes_back_torn_and_the_torn_save_is_moved_aside(
    project, layout, policy, home, pointer
):
    console, found = crash_in_the_third_save(project, layout, **policy)
    assert (found["folder"], found["step"]) == (str(project.folder / home), "20")
    assert pointer[1] in found["files"][pointer[0]] and "half" not in found["files"].values()
    checkpoints = project.status("run")["checkpoints"]
    assert [checkpoint["step"] for checkpoint in checkpoints] == [10, 20]
    for checkpoint in checkpoints:
        assert [path.read_text() for path in Path(checkpoint["path"]).rglob("*") if path.is_file()].count(
            "whole"
        ) == 2
    moved = [path.read_text() for path in project.folder.glob("ckpt.torn/**/*") if path.is_file()]
    assert "half" in moved and f"was moved to {project.folder}/ckpt.torn" in console
    assert ("checkpoints.done" in console) == (layout == "unmarked")


def test_in_place_copies_nothing_deletes_nothing_and_bears_the_trainers_pruning(project, tmp_path):
    root = tmp_path / "shared disk"
    _, found = crash_in_the_third_save(
        project, "megatron", f"'{root}'", watch=f"{root}/iter_*", in_place=True
    )
    assert (found["folder"], found["files"][TRACKER]) == (str(root), "20")
    stored = {path.name for path in (project.folder / "run/checkpoints").rglob("*") if path.is_file()}
    assert stored == {"manifest.json", "in-place.json", TRACKER}
    assert project.launch("checkpoint", "run").stdout == f"{root}\n"

    shutil.rmtree(root / "iter_0000020")
    done = project.launch("resume", "run", "--set", "checkpoints.keep=1")
    assert "passing over the checkpoint of step 20" in done.stderr and "damaged" not in done.stderr
    assert (sorted(os.listdir(root)), (root / TRACKER).read_text()) == (["iter_0000010", TRACKER], "10")


def test_in_place_reads_none_of_2_gb(project):
    """No process of the launcher does, since the agent shares the driver's here."""
    command = f"mkdir iter_1; truncate -s 2G iter_1/shard; printf 1 > {TRACKER}; "
    command += "until [ -e end ]; do sleep 0.1; done"
    spec = project.spec(
        run=command, framework="none", ranks=1, checkpoints={"watch": "iter_*", "in_place": True}
    )
    job = project.start(spec, "--run-dir", "run")
    project.await_status(lambda _: "checkpoint of step 1 is stored (2,147.5 MB)" in job.console.read_text())
    assert int(Path(f"/proc/{job.pid}/io").read_text().split()[1]) < 100e6
    project.write("end", "")
    project.finish(job)


def test_a_whole_save_that_a_killed_driver_missed_is_taken_and_another_runs_is_left_alone(project):
    os.utime(project.write("out/checkpoint-900/trainer_state.json", "{}"), (1, 1))
    command = '[ -n "${checkpoint.dir}" ] || { echo step: 1; sleep 3600; }; echo from ${checkpoint.step}'
    job = project.start(
        project.spec(run=command, framework="none", ranks=1, checkpoints={"watch": "out/checkpoint-*"}),
        *("--run-dir", "run"),
    )
    project.await_steps()
    job.kill()
    job.wait()
    for step, state in ((5, "{}"), (6, '{"global_st')):
        project.write(f"out/checkpoint-{step}/trainer_state.json", state)
    (project.folder / "out/checkpoint-7").mkdir()
    project.launch("resume", "run")
    assert project.output(0, "run").endswith("from 5\n")
    assert sorted(os.listdir(project.folder / "out")) == ["checkpoint-5", "checkpoint-900"]


def test_loose_files_stay_in_place_too(project):
    command = (
        '[ -n "${checkpoint.file}" ] || { echo 1 > net_7.ckpt; sleep 1.5; exit 1; }; cat ${checkpoint.file}'
    )
    policy = {"watch": "*.ckpt", "in_place": True}
    project.launch(project.spec(run=command, framework="none", ranks=1, retry={"max": 1}, checkpoints=policy))
    assert (project.output(0), project.status()["checkpoints"]) == (
        "1\n",
        [{"step": 7, "path": str(project.folder)}],
    )
