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
    assert "from the checkpoint of step 10" in done.stderr and "WARNING" not in done.stderr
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


# It writes a save with `save FOLDER FILE...`. Only the first attempt goes past this.
SHELL = """save() { mkdir -p "$1"; d=$1; shift
for f; do mkdir -p "$(dirname "$d/$f")"; echo new > "$d/$f"; done; }
[ $LAUNCH_ATTEMPT = 1 ] || { echo "from ${checkpoint.step}"; exit; }
"""


def restarted_from(project, script, watch, **policy):
    fields = {
        "framework": "none",
        "retry": {"max": 1, "backoff": 0},
        "checkpoints": {"watch": watch, **policy},
    }
    project.launch(project.spec(run=f"{SHELL}{script}; exit 1", ranks=1, **fields), "--run-dir", "run")
    return int(project.output(0, "run").split()[-1])


@pytest.mark.parametrize(
    ("old", "script", "watch", "step"),
    [
        (
            "out/checkpoint-4/trainer_state.json",
            "save out/checkpoint-4 model.safetensors",
            "out/checkpoint-*",
            0,
        ),
        (
            "",
            "save out/step-4 {a,b}/{0.distcp,.metadata}; sleep 1; save out/step-8 a/{0.distcp,.metadata}",
            "out",
            4,
        ),
        ("", "save out/step-4 extra.pt; sleep 1.6; save out/step-4 0.distcp", "out/step-*", 0),
        ("out/checkpoint-9/trainer_state.json", "save out net_3.ckpt; sleep 1.6", "out", 3),
        ("", "save out/rank_0 net_rank_0-1_6.ckpt; sleep 1.6", "out", 6),
        (f"out/{TRACKER}", "save out/iter_2 shard", "out/iter_*", 0),
        ("", "save out/checkpoint-2 trainer_state.json; ln -s loop out/checkpoint-2/loop", "out", 0),
    ],
    ids=[
        "another run's mark",
        "half its parts",
        "an early file",
        "old folder",
        "no meta.json",
        "old tracker",
        "loop",
    ],
)
def test_what_only_looks_like_a_whole_save_is_not_taken_and_hides_no_other(project, old, script, watch, step):
    project.write(old or "nothing", "{}")
    assert restarted_from(project, script, watch) == step
    assert TRACKER not in old or (project.folder / old).exists()


def test_done_may_be_given_the_parent_whose_other_files_stay(project):
    pretrained = project.write("out/pretrained.pt", "old")
    assert restarted_from(project, "save out/v1 part OK; sleep 1; save out/v2 part", "out", done="OK") == 1
    assert sorted(os.listdir(pretrained.parent)) == ["pretrained.pt", "v1"]


def test_a_pointer_in_the_workdir_itself_is_set_back(project):
    script = "save global_step90 a b; printf global_step90 > latest; sleep 1; "
    script += "save global_step100 a; printf global_step100 > latest"
    assert restarted_from(project, script, "global_step*") == 90
    assert (project.folder / "latest").read_text() == "global_step90"


def test_a_resumed_run_leaves_what_a_later_run_saved(project):
    assert restarted_from(project, "save out/checkpoint-1 trainer_state.json", "out") == 1
    project.write("out/checkpoint-700/trainer_state.json", "{}")
    done = project.launch("resume", "run", "--set", "retry.max=0")
    assert (
        "from the checkpoint of step 1\n" in done.stderr and "checkpoint-700 was written while" in done.stderr
    )


def test_the_workdir_may_lie_in_the_run_folder_as_a_submitted_jobs_does(project):
    project.env["LAUNCH_RUNS_DIR"] = str(project.folder.parent)
    assert restarted_from(project, "save out/checkpoint-3 trainer_state.json", "out") == 3
