"""Runs that wait for others, know their own id, and keep where they came from."""

import json
import os
import signal
import subprocess
import tarfile

import pytest

from harness import wait_until

pytestmark = pytest.mark.in_process
PLAIN = {"framework": "none", "ranks": 1, "retry": {"max": 0}}
STAGE = """
import os, pathlib, sys, time
import ranklaunch_worker as job
while not os.path.exists("go"):
    time.sleep(0.05)
word, earlier = sys.argv[1], pathlib.Path(sys.argv[2]).read_text() if sys.argv[2:] else ""
assert word != "broken"
with job.checkpoint(1) as folder:
    (folder / "model.ckpt").write_text(f"{earlier}{word} ")
"""


def start_stages(project, *words):
    project.write("stage.py", STAGE)
    jobs = []
    for word, earlier in zip(words, (None, *words), strict=False):
        run = ["python", "stage.py", word, *["${after.file}"] * bool(earlier)]
        spec = project.spec(run=run, file=f"{word}.yaml", **PLAIN)
        jobs.append(project.start(spec, "--run-dir", f"runs/{word}", *["--after", earlier] * bool(earlier)))
        project.await_status(lambda status: "versions" in status, f"runs/{word}")
    return jobs


def test_three_stages_pass_their_checkpoint_on(project):
    jobs = start_stages(project, "pretrain", "tune", "judge")
    waiting = json.loads(project.launch("ls", "--state", "pending", "--name", "U", "--json").stdout)
    assert [(run["name"], run["ranks"]) for run in waiting] == [("tune", []), ("judge", [])]
    project.write("go", "")
    project.launch("wait", "judge")
    assert (project.folder / "runs/judge/checkpoints/1/model.ckpt").read_text() == "pretrain tune judge "
    assert "it starts from the checkpoint of step 1 of tune-" in project.finish(jobs[2])


def test_a_failed_stage_fails_the_rest(project):
    start_stages(project, "broken", "tune", "judge")
    project.write("go", "")
    assert "it comes after tune-" in project.launch("wait", "judge", code=1).stderr
    ends = [project.status(name) for name in ("broken", "tune", "judge")]
    kinds = [(end["state"], end["cause"]["kind"], end["attempts"]) for end in ends]
    assert kinds == [("failed", "exception", 1), ("failed", "dependency", 0), ("failed", "dependency", 0)]


def test_queued_jobs_go_one_at_a_time_and_in_order_past_those_that_are_killed_or_stopped(project):
    work = "echo +$N >> order; while [ ! -e go$N ]; do sleep 0.05; done; echo -$N >> order"
    spec, jobs, order = project.spec(run=work, **PLAIN), [], project.folder / "order"
    for number in range(6):
        jobs.append(project.start(spec, "--queue", "--run-dir", f"q{number}", "--set", f"env.N={number}"))
        project.await_status(lambda status: "versions" in status, f"q{number}")
    project.launch("stop", "q4")
    project.launch("wait", "q4", code=143)
    for number in (0, 2, 3, 5):
        project.write(f"go{number}", "")
    wait_until(lambda: order.exists() and "+1" in order.read_text(), "the second has its turn")
    os.kill(jobs[1].pid, signal.SIGKILL)
    project.finish(jobs[5])
    assert order.read_text().split() == ["+0", "-0", "+1", "+2", "-2", "+3", "-3", "+5", "-5"]


def test_a_run_knows_its_id_and_is_known_by_it_in_any_folder(project):
    project.write("data/rows", "")
    project.write("old/last.ckpt", "")
    spec = project.spec(
        run="mkdir ${run.id}; echo $LAUNCH_RUN_ID $NAME $DATA $OWN '${run.dir}' > ${run.id}/said",
        env={"NAME": "x-${run.id}", "DATA": "${inputs.data}/rows", "OWN": "${inputs.dta}"},
        inputs={"data": "data"},
        outputs=["${run.id}/said"],
        checkpoints={"watch": "old/*.ckpt"},
        **PLAIN,
    )
    console = project.launch(spec, "--run-dir", "run").stderr
    assert "checkpoints.watch already matches old/last.ckpt" in console
    assert "env.OWN: ${inputs.dta} is not defined, and stays as text. Did you mean inputs.data?" in console
    run_id = project.status("run")["id"]
    said = (project.folder / "run/outputs/rank-0" / run_id / "said").read_text().split()
    assert said == [run_id, f"x-{run_id}", f"{project.folder}/data/rows", "${inputs.dta}", "${run.dir}"]
    project.folder = project.folder / "data"
    assert project.status(run_id)["state"] == "succeeded"


def test_a_run_keeps_its_origins_without_secrets_and_a_report_shows_what_differs(project):
    def git(*words):
        argv = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words]
        return subprocess.run(argv, cwd=project.folder, check=True, capture_output=True, text=True).stdout

    project.write("train.sh", "true\n")
    project.write(".env", "API_KEY=first-of-the-keys\n")
    spec = project.spec(run="sh train.sh", **PLAIN)
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    project.launch(spec, "--run-dir", "runs/clean")
    project.write("train.sh", "export HF_TOKEN=hf_abcdefghijklmnop\necho edited\n")
    project.write(".env", "API_KEY=second-of-the-keys\n")
    project.launch(spec, "--run-dir", "runs/edited")

    facts, commit = [project.status(n)["provenance"] for n in ("clean", "edited")], git("rev-parse", "HEAD")
    assert [(one["git_commit"] + "\n", one["git_dirty"]) for one in facts] == [
        (commit, False),
        (commit, True),
    ]
    assert facts[0]["packages"]["pytest"] == pytest.__version__
    kept = project.folder / "runs/edited/provenance"
    with tarfile.open(kept / "code.tar.gz") as archive:
        assert sorted(archive.getnames()) == ["job.yaml", "train.sh"]
        copy = archive.extractfile("train.sh").read().decode()
    for text in (copy, (kept / "uncommitted.diff").read_text()):
        assert "echo edited" in text and "hf_abc" not in text and "of-the-keys" not in text
    project.launch("report", "clean", "edited", "-o", "report.html")
    page = (project.folder / "report.html").read_text()
    assert "file train.sh" in page and f"{commit[:12]}, with changes" in page and "file job.yaml" not in page


def test_the_copy_of_the_code_loses_its_secrets_and_nothing_else(project):
    code = "api_key = args.wandb_key\npassword = os.environ['DB_PASSWORD']\n"
    project.write("train.py", code + "os.environ['WANDB_API_KEY'] = 'value-number-1'\n")
    project.write("other.yaml", "env:\n  HF_TOKEN: value-number-2\n  # HF_TOKEN: value-number-3\n")
    project.launch(project.spec(run="true", **PLAIN), "--run-dir", "run")
    with tarfile.open(project.folder / "run/provenance/code.tar.gz") as archive:
        script, other = (archive.extractfile(name).read().decode() for name in ("train.py", "other.yaml"))
    assert script.startswith(code) and "value-number" not in script + other


def test_a_stage_that_has_begun_resumes_after_the_earlier_one_is_cleaned(project):
    project.launch(project.spec(run="true", **PLAIN), "--run-dir", "first")
    project.launch(project.spec(run="test -e ok", **PLAIN), "--run-dir", "later", "--after", "first", code=1)
    project.launch("clean", "first", "--yes")
    project.write("ok", "")
    project.launch("resume", "later")
