"""People's own scripts, unchanged."""

import json
import subprocess

import pytest

from harness import BIN, PATIENCE, Project, free_port
from venvs import venv_with

TRAIN = "python model_train.py"


def weight_files(project, name="weights"):
    return [(project.folder / f"{name}-{rank}.bin").read_bytes() for rank in range(2)]


@pytest.fixture(scope="module")
def under_msrun(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("msrun"))
    project.spec("model_train.py")
    options = ["--worker_num=2", "--local_worker_num=2", f"--master_port={free_port()}", "--join=True"]
    try:
        subprocess.run(
            [BIN / "msrun", *options, "model_train.py"],
            cwd=project.folder,
            env=project.env | {"PATH": f"{BIN}:{project.env['PATH']}"},
            check=True,
            capture_output=True,
            timeout=PATIENCE,
        )
    finally:
        project.close()
    return weight_files(project)


@pytest.fixture(scope="module")
def vendor_environment(tmp_path_factory):
    return venv_with("mindspore", tmp_path_factory.mktemp("vendor"))


@pytest.mark.in_process
def test_a_model_train_script_gives_the_bytes_that_it_gives_under_msrun(project, under_msrun):
    project.launch(project.spec("model_train.py", run=TRAIN))
    assert weight_files(project) == under_msrun
    assert project.status()["replicas"] == "identical"
    for rank in range(2):
        assert [point["step"] for point in project.metrics("loss") if point["rank"] == rank] == list(
            range(1, 11)
        )
    assert "interpreter" not in project.launch("logs", "--rank", "scheduler").stdout


@pytest.mark.in_process
def test_without_its_gradient_reduction_it_is_reported_as_diverged(project):
    done = project.launch(project.spec("model_train.py", run=f"{TRAIN} --no-reduction"))
    assert project.status()["replicas"] == "diverged"
    assert "WARNING: the replicas DIVERGED" in done.stderr


@pytest.mark.in_process
def test_ranks_that_all_believe_they_are_rank_0_are_warned_of(project):
    done = project.launch(project.spec("model_train.py", run=f"{TRAIN} --alone"))
    assert "every rank believes that it is rank 0" in done.stderr
    assert project.status()["replicas"] == "unchecked"


@pytest.mark.parametrize("field", ["setup", "python"])
@pytest.mark.in_process
def test_it_runs_in_an_environment_that_has_only_mindspore(project, under_msrun, vendor_environment, field):
    choice = (
        f"source {vendor_environment}/bin/activate"
        if field == "setup"
        else f"{vendor_environment}/bin/python"
    )
    project.launch(project.spec("model_train.py", run=TRAIN, **{field: choice}))
    assert f"interpreter {vendor_environment}\n" in project.output(1)
    assert weight_files(project) == under_msrun
    assert project.status()["replicas"] == "identical"


@pytest.mark.in_process
def test_the_callback_reports_once_a_step_and_saves_on_a_stop(project):
    spec = project.spec("model_train.py", run=f"{TRAIN} --callback --epochs 100000")
    job = project.start(spec, "--run-dir", "run")
    project.await_steps(12)
    project.launch("stop", "run")
    project.finish(job, 143)
    status = project.status("run")
    steps = [point["step"] for point in project.metrics("loss", "run") if point["rank"] == 1]
    assert steps == list(range(1, status["checkpoints"][-1]["step"] + 1))
    assert status["replicas"] == "identical"


@pytest.mark.parametrize(
    ("how", "exit_code", "kind", "words"),
    [
        ("raise", 1, "exception", "ValueError: bad label 17"),
        ("exit", 3, "exit", "code 3"),
        ("die", 137, "signal", "SIGKILL"),
    ],
)
@pytest.mark.in_process
def test_the_rank_that_fails_while_its_peers_wait_is_the_one_named(project, how, exit_code, kind, words):
    done = project.launch(project.spec("collectives.py", run=f"python collectives.py {how}"), code=exit_code)
    status = project.status()
    assert (status["cause"]["kind"], status["cause"]["rank"], status["exit_code"]) == (kind, 1, exit_code)
    assert status["ranks"][0]["phase"] in ("killed", "failed")
    closing = done.stderr[done.stderr.index("launch: failed:") :]
    for expected in (f"rank 1 (host {status['ranks'][1]['host']}, device 1", words, f"about to {how}"):
        assert expected in closing
    assert ("in misbehave" in closing) == (how == "raise")


@pytest.mark.in_process
def test_equal_errors_are_grouped(project):
    done = project.launch(
        project.spec(run=["python", "-c", "{}['label']"], framework="none", ranks=3), code=1
    )
    cause = project.status()["cause"]
    assert sorted([cause["rank"], *cause["same_on"]]) == [0, 1, 2]
    assert done.stderr.count("its traceback") == 1


def test_a_flood_of_output_is_kept_to_the_byte(project):
    line = r"b'%d line %d%s\n' % (rank, n, b' \xff\xfe' * (n % 7 == 0))"
    lines = f"b''.join({line} for n in range(100_000)) + b'end'"
    program = "import os; rank = int(os.environ['RANK_ID'])\n"
    program += f"for line in ({lines}).splitlines(True): os.write(1, line)"
    project.launch(project.spec(run=["python", "-c", program], framework="none", ranks=4))
    for rank in range(4):
        assert project.launch("logs", "--raw", "--rank", rank, text=False).stdout == eval(
            lines, {"rank": rank}
        )
    assert project.launch("logs", text=False).stdout.count(b"\n") == 400_004


AWKWARD = {"a": "two words", "b": 'it\'s "quoted"', "c": "$HOME `id` $(id) *", "d": ""}


@pytest.mark.parametrize(
    "run",
    [
        "python show_environment.py ${params.a} \"${params.b}\" '${params.c}' ${params.d}",
        ["python", "show_environment.py", "${params.a}", AWKWARD["b"], "${params.c}", ""],
    ],
    ids=["string", "list"],
)
@pytest.mark.in_process
def test_arguments_reach_every_rank_unchanged(project, run):
    project.launch(project.spec("show_environment.py", run=run, params=AWKWARD, framework="none"))
    for rank in range(2):
        assert json.loads(project.output(rank).splitlines()[0])["argv"] == list(AWKWARD.values())


@pytest.mark.in_process
def test_each_rank_can_have_a_folder_of_its_own(project):
    project.write("conf/net.yaml", "depth: 50")
    original = project.write("mine", "the original")
    spec = project.spec(
        run="cat conf/net.yaml > conf/seen; echo $RANK_ID > mine", cwd="per_rank", framework="none"
    )
    project.launch(spec, "--run-dir", "run")
    for rank in range(2):
        work = project.folder / "run" / "work" / f"rank-{rank}"
        left = {
            str(path.relative_to(work)): path.read_text() for path in work.rglob("*") if not path.is_dir()
        }
        assert left == {"mine": f"{rank}\n", "conf/seen": "depth: 50"}
    assert not (project.folder / "conf" / "seen").exists()
    assert original.read_text() == "the original"


@pytest.mark.in_process
def test_a_failing_setup_shows_its_output_and_starts_nothing(project):
    spec = project.spec(run="touch started", setup="echo no such toolkit; false", retry={"max": 2})
    done = project.launch(spec, code=1)
    assert "setup exited with code 1" in done.stderr
    assert "no such toolkit" in done.stderr
    assert not (project.folder / "started").exists()
    assert project.status()["attempts"] == 1


@pytest.mark.in_process
def test_the_users_own_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "print('the own one ran')")
    spec = project.spec(run="python -c pass", framework="none", ranks=1, env={"PYTHONPATH": "site"})
    project.launch(spec)
    assert project.output(0) == "the own one ran\n"


@pytest.mark.in_process
def test_secrets_reach_the_ranks_and_nothing_else(project):
    secret = "s3cr3t-value"
    command = 'echo "$API_TOKEN" | tee "$OUT"; python -c "import os; int(os.environ[\'API_TOKEN\'])"'
    spec = project.spec(run=command, framework="none", ranks=1, env={"OUT": "first"})
    done = project.launch(spec, "--run-dir", "run", "--set", f"env.API_TOKEN={secret}", code=1)
    assert "Export API_TOKEN" in project.launch("resume", "run", code=2).stderr
    again = project.launch("resume", "run", "--set", "env.OUT=second", env={"API_TOKEN": secret}, code=1)

    assert [(project.folder / name).read_text() for name in ("first", "second")] == [f"{secret}\n"] * 2
    stored = b"".join(path.read_bytes() for path in (project.folder / "run").rglob("*") if path.is_file())
    assert (
        secret
        not in stored.decode(errors="replace") + done.stdout + done.stderr + again.stdout + again.stderr
    )


@pytest.mark.in_process
def test_inside_another_launchers_rank_it_refuses(project):
    done = project.launch(project.spec(run="true"), env={"RANK_ID": "3", "RANK_SIZE": "8"}, code=2)
    assert "Start launch only once" in done.stderr
    assert not (project.folder / "runs").exists()


@pytest.mark.cluster
@pytest.mark.in_process
def test_two_paddle_ranks_all_reduce(project):
    program = (
        "import paddle, paddle.distributed as dist; dist.init_parallel_env();value = "
        "paddle.to_tensor([dist.get_rank() + 1.0]); dist.all_reduce(value); print('sum', float(value))"
    )
    project.launch(project.spec(run=["python", "-c", program], framework="paddle"))
    assert ["sum 3.0" in project.output(rank) for rank in range(2)] == [True, True]
