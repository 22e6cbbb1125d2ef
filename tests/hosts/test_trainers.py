"""Real torch and Hugging Face scripts, unchanged. KILL_ROUNDS=10 repeats the kills with other seeds."""

import contextlib
import os
import random
import subprocess
import time

import psutil
import pytest
from test_hosts import pair  # noqa: F401

from harness import BIN, PATIENCE, PROGRAMS, ROOT, Project, free_port

pytestmark = pytest.mark.cluster
TORCH = BIN.parent / "torch" / "bin"
JOB = {
    "framework": "torch",
    "python": str(TORCH / "python"),
    "env": {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
}
TRAINERS = {
    "hugging_face.py": ("out/checkpoint-*", "out/checkpoint-80/model.safetensors"),
    "sharded_torch.py": ("out/step-*", "weights.bin"),
}


@pytest.fixture(scope="module", params=TRAINERS)
def trainer(request, tmp_path_factory):
    """The script, and the weights that it ends with under torchrun."""
    project = Project(tmp_path_factory.mktemp("torchrun"))
    project.spec(request.param)
    command = [TORCH / "torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", request.param]
    try:
        subprocess.run(
            command,
            cwd=project.folder,
            env=project.env | JOB["env"],
            check=True,
            timeout=PATIENCE,
            capture_output=True,
        )
    finally:
        project.close()
    return request.param, (project.folder / TRAINERS[request.param][1]).read_bytes()


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILL_ROUNDS", 1))))
@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.in_process), 2])
def test_killed_at_random_and_in_a_save_it_ends_with_torchruns_weights(
    project, request, trainer, nodes, seed
):
    (script, expected), chance = trainer, random.Random(f"{nodes} {seed}")
    watch, weights = TRAINERS[script]
    resume_args = {"resume_args": "--resume_from_checkpoint ${checkpoint.dir}"} if "face" in script else {}
    fields = {"run": f"python {script}", "retry": {"max": 2}, "checkpoints": {"watch": watch}}
    spec = project.spec(script, ranks=2 // nodes, **JOB, **fields, **resume_args)
    hosts = request.getfixturevalue("pair").over_ssh() if nodes == 2 else ()
    job = project.start(spec, *hosts, "--run-dir", "run")

    for attempt, step in enumerate((20, 60), 1):
        status = project.await_status(
            lambda now, n=attempt: (
                now["attempts"] == n and now["phase"] in ("preparing", "training") and now["ranks"][1]["pid"]
            )
        )
        victim = psutil.Process(chance.choice(status["ranks"])["pid"])
        while not (project.folder / watch.replace("*", str(step))).exists():
            assert job.poll() is None, job.console.read_text()
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.02 if attempt == 1 + seed % 2 else 0.9))  # in the save, or after it
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()

    console = project.finish(job)
    status = project.status("run")
    assert (status["attempts"], status["replicas"], status["checkpoints"][-1]["step"]) == (3, "identical", 80)
    assert console.count("killed by SIGKILL") == 2 and "imports the framework itself" not in console
    assert "trains alone" not in console
    assert "attempt 3: starting rank 0-1 from the checkpoint of step" in console
    assert (project.folder / weights).read_bytes() == expected
    print("moved aside:", console.count("was moved to"))


@pytest.mark.in_process
def test_a_trainer_that_ignores_the_other_ranks_is_warned_of(project):
    script = (PROGRAMS / "hugging_face.py").read_text().replace("max_steps=80", "max_steps=1")
    project.write("alone.py", script.replace("use_cpu=True,", "").replace('ddp_backend="gloo",', ""))
    spec = project.spec(run="python alone.py", **JOB)
    assert project.launch(spec).stderr.count("each rank's Trainer trains alone") == 1


DDP = """
import os, sys, time, torch
torch.distributed.init_process_group("gloo")
print("drew", torch.rand(1).item())
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def read_batch(step):
    if (step, os.environ["RANK"]) == (3, "1"): eval(sys.argv[1])
    return torch.rand(2)
for step in range(1, 6):
    net(read_batch(step)).sum().backward()
    optimizer.step()
    print(f"step: {step} loss: 1")
"""


def ddp(project, mishap, code, **fields):
    project.write("ddp.py", DDP)
    project.launch(project.spec(run=["python", "ddp.py", mishap], **JOB, **fields), code=code)
    return project.status()


@pytest.mark.in_process
def test_the_rank_that_raises_is_named_and_not_its_victim(project):
    cause = ddp(project, "{}['label']", 1)["cause"]
    assert (cause["kind"], cause["rank"], cause["message"]) == ("exception", 1, "KeyError: 'label'")


@pytest.mark.in_process
def test_the_rank_that_hangs_is_named_with_its_stack(project):
    cause = ddp(project, "time.sleep(3600)", 1, timeouts={"step": 3})["cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1) and "read_batch" in cause["traceback"]


@pytest.mark.in_process
def test_diverged_replicas_are_told_and_forked_ranks_draw_their_own_numbers(project):
    status = ddp(project, "net.module.bias.data.add_(1)", 0)
    assert status["replicas"] == "diverged" and status["versions"]["torch"].startswith("2.")
    assert len({project.output(rank).partition("drew")[2].split()[0] for rank in range(2)}) == 2


@pytest.mark.in_process
def test_a_torch_that_has_no_card_is_told_so():
    program = "import torch; from ranklaunch_worker.hook import device; print(device.of_torch())"
    env = {"PYTHONPATH": str(ROOT / "workers"), "LAUNCH_DEVICE": "ascend"}
    said = subprocess.run([TORCH / "python", "-c", program], env=env, capture_output=True, text=True).stdout
    assert "this torch has no such card. Import torch_npu" in said


@pytest.mark.in_process
def test_the_doctor_reduces_with_torch(project):
    project.write("train.py", "import torch")
    report = project.launch("doctor", "-n", 2, "--set", f"python={JOB['python']}", "train.py").stdout
    assert "2 rank(s) on cpu got the right sum" in report and "torch" in report


@pytest.mark.parametrize(
    ("nodes", "ranks", "workers"), [pytest.param(1, 3, 0, marks=pytest.mark.in_process), (2, 2, 2)]
)
def test_a_torch_loop_through_job_steps_ends_with_torchruns_weights(project, request, nodes, ranks, workers):
    run = f"python torch_loop.py {workers} 5 8 17"
    fields = {"run": run, "retry": {"max": 3}, "checkpoints": {"every": 3}}
    spec = project.spec("torch_loop.py", ranks=ranks // nodes, **JOB, **fields)
    command = [
        TORCH / "torchrun",
        f"--nproc-per-node={ranks}",
        f"--master-port={free_port()}",
        "torch_loop.py",
    ]
    env = project.env | JOB["env"] | {"PYTHONPATH": str(ROOT / "workers")}
    subprocess.run([*command, str(workers)], cwd=project.folder, env=env, check=True, timeout=PATIENCE)
    project.launch(
        spec, *(request.getfixturevalue("pair").over_ssh() if nodes == 2 else ()), "--run-dir", "run"
    )
    for rank in range(ranks):
        struck, plain = (project.folder / at / f"end-{rank}.txt" for at in (f"run/outputs/rank-{rank}", "."))
        assert struck.read_text() == plain.read_text()
    assert sorted({point["attempt"] for point in project.metrics("loss", "run") if point["step"] <= 3}) == [1]
