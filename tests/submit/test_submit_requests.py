"""What `submit --dry-run` prints for each kind of cluster."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from ranklaunch.spec.model import JobSpec, Slurm
from ranklaunch.submit.kuberay_manifest import LONGEST_NAME, object_name, ray_job
from ranklaunch.submit.slurm_script import batch_script, submission_environment

SECRET = "s3cr3t-value"
AWKWARD = 'a b"; $(touch x) #'


def dry_run(project, to, code=0, **fields):
    spec = project.spec(run="python train.py", env={"API_TOKEN": SECRET}, **fields)
    done = project.launch("submit", spec, "--to", to, "--dry-run", code=code)
    assert SECRET not in done.stdout + done.stderr
    assert not (project.folder / "runs").exists()
    return done.stdout or done.stderr


def on_gpus(**kubernetes):
    return {"resources": {"device": "gpu"}, "kubernetes": {"image": "x", **kubernetes}}


def test_the_ray_request_names_its_id_and_leaves_time_to_stop(project):
    request = json.loads(dry_run(project, "http://127.0.0.1:1", timeouts={"stop": "2m"}))
    assert request["submission_id"].startswith("job-")
    assert request["runtime_env"]["env_vars"] == {
        "API_TOKEN": "<secret API_TOKEN>",
        "RAY_JOB_STOP_WAIT_TIME_S": "180",
    }


@pytest.mark.parametrize(
    ("fields", "most", "asked"),
    [
        ({"resources": {"device": "ascend", "ranks_per_node": 8}}, 192, ["33"]),
        ({"resources": {"ranks_per_node": 8}}, 192, ["9"]),
        ({"resources": {"ranks_per_node": 8}}, 2, ["2"]),
        ({"slurm": {"options": ["--cpus-per-gpu=3"]}}, 192, []),
    ],
)
def test_a_slurm_node_gets_cpus_for_its_ranks(fields, most, asked):
    script = batch_script(
        JobSpec.model_validate(fields), 1, "run", Path("/r"), Path("/r/log"), "python", most
    )
    assert re.findall("--cpus-per-task=(.*)", script) == asked


@pytest.mark.parametrize(
    ("device", "named", "scheduler"),
    [("ascend", None, "volcano"), ("ascend", "default-scheduler", "default-scheduler"), ("gpu", None, None)],
)
def test_ascend_pods_go_to_mindclusters_scheduler(device, named, scheduler):
    spec = JobSpec(resources={"device": device}, kubernetes={"image": "x", "scheduler": named})
    [workers] = ray_job(spec, 1, "run", [])["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert workers["template"]["spec"].get("schedulerName") == scheduler


@pytest.mark.parametrize(
    ("storage", "losses", "limit"), [("s3://b/r", 2, 2), (None, 2, None), ("s3://b/r", 0, None)]
)
def test_kuberay_replaces_a_lost_head_only_if_there_is_a_mirror_to_go_on_from(storage, losses, limit):
    fields = {"resources": {"device": "cpu"}, "kubernetes": {"image": "x"}, "retry": {"node_losses": losses}}
    assert ray_job(JobSpec(storage=storage, **fields), 1, "run", [])["spec"].get("backoffLimit") == limit


def test_the_batch_script_has_the_specs_settings_and_users_text_as_text(project):
    slurm = {
        "partition": "train",
        "account": "vision",
        "time": "2h",
        "options": ["--exclusive", f"--comment={AWKWARD}"],
    }
    lines = dry_run(
        project, "slurm", name=AWKWARD, slurm=slurm, resources={"nodes": 3, "device": "gpu"}
    ).splitlines()
    options = [option for line in lines if line.startswith("#SBATCH") for option in shlex.split(line[8:])]
    expected = [
        "--nodes=3",
        "--partition=train",
        "--account=vision",
        "--time=120",
        "--gres=gpu:2",
        "--requeue",
    ]
    assert {*expected, "--signal=B:USR1@60", "--exclusive", f"--comment={AWKWARD}"} <= set(options)
    assert not any("touch x" in line for line in lines if not line.startswith("#SBATCH"))


@pytest.mark.parametrize(
    "slurm",
    [
        {"partition": "a\nrm x"},
        {"options": ["--qos=a\nrm x"]},
        {"options": ["-N 2"]},
        {"options": ["--nodes=9"]},
    ],
)
def test_what_would_break_the_script_is_refused(project, slurm):
    assert ": slurm." in dry_run(project, "slurm", code=2, slurm=slurm)


def test_stale_variables_of_the_submitting_shell_are_dropped():
    kept = {"PATH": "/bin", "SLURM_CONF": "/etc/slurm.conf", "SBATCH_ACCOUNT": "mine"}
    stale = dict.fromkeys(
        ("SLURM_NTASKS", "SLURMD_NODENAME", "SRUN_CPUS_PER_TASK", "SBATCH_PARTITION", "RAY_ADDRESS"), "x"
    )
    assert submission_environment(kept | stale, JobSpec(slurm=Slurm(partition="train"))) == kept


@pytest.mark.parametrize(
    ("device", "resource"), [("ascend", "huawei.com/Ascend910"), ("gpu", "nvidia.com/gpu")]
)
def test_the_rayjob_asks_for_the_cards_and_refers_to_its_secrets(project, device, resource):
    resources = {"nodes": 3, "device": device}
    job = yaml.safe_load(
        dry_run(project, "k8s", name=AWKWARD, resources=resources, kubernetes={"image": "train:1"})
    )
    cluster = job["spec"]["rayClusterSpec"]
    [workers] = cluster["workerGroupSpecs"]
    [container] = workers["template"]["spec"]["containers"]
    assert (workers["replicas"], container["image"], container["resources"]["limits"][resource]) == (
        3,
        "train:1",
        "2",
    )
    assert (cluster["authOptions"], "rayVersion" in cluster) == ({"mode": "token"}, True)
    [variable] = cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    assert variable["valueFrom"]["secretKeyRef"] == {"name": job["metadata"]["name"], "key": "API_TOKEN"}
    if device == "ascend":
        assert json.loads(*shlex.split(workers["rayStartParams"]["resources"])) == {"NPU": 2}


@pytest.mark.parametrize("memory", ["200Gi", "1.5Ti", "200G", "2e11", "1000000000"])
def test_the_pods_get_the_memory_as_it_was_written(memory):
    job = ray_job(JobSpec.model_validate(on_gpus(memory=memory)), 1, "run", [])
    [workers] = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    assert workers["template"]["spec"]["containers"][0]["resources"]["limits"]["memory"] == memory


def test_a_rayjobs_name_fits_and_stays_unique():
    name = object_name("A_very.long-" * 8 + "20260101-120000-ab12")
    assert len(name) <= LONGEST_NAME
    assert name.endswith("a-very-long-20260101-120000-ab12")


@pytest.mark.parametrize(
    ("to", "fields", "words"),
    [
        ("k8s", {"resources": {"device": "cpu"}}, "kubernetes.image is missing"),
        ("k8s", {"kubernetes": {"image": "x"}}, "resources.device is auto"),
        ("k8s", on_gpus(memory="200GB"), "kubernetes.memory: Kubernetes cannot read '200GB'"),
        ("k8s", on_gpus(memory="200 Gi"), "Write it as 200Gi"),
        ("k8s", on_gpus(card_resource="gpu"), "kubernetes.card_resource: 'gpu' lacks its vendor's domain"),
        ("head:8265", {}, "expected http://HEAD:8265, slurm or k8s"),
        ("slurm", {"storage": "ftp://host/runs"}, "expected s3://BUCKET/PATH"),
    ],
)
def test_what_cannot_be_submitted_is_refused(project, to, fields, words):
    assert words in dry_run(project, to, code=2, **fields)


def test_a_secret_that_kubernetes_refuses_takes_its_rayjob_back(project):
    kubectl = f"""#!/bin/sh
echo "$2" >> {project.folder}/calls
case "$*" in *jsonpath*|*delete*) ;; *) echo "secrets is forbidden" >&2; exit 1;; esac
"""
    project.write("bin/kubectl", kubectl).chmod(0o755)
    spec = project.spec(
        run="true", resources={"device": "cpu"}, kubernetes={"image": "x", "namespace": "team"}
    )
    done = project.launch(
        "submit", spec, "--to", "k8s", env={"PATH": f"{project.folder}/bin:/usr/bin:/bin"}, code=1
    )
    assert "secrets is forbidden" in done.stderr
    assert (project.folder / "calls").read_text().split() == ["apply", "apply", "delete"]
    assert project.launch("ls", "--json").stdout == "[]\n"


def test_a_rayjob_whose_pods_never_came_offers_only_what_works(project):
    project.write("bin/kubectl", """#!/bin/sh\ncase "$*" in *"get rayjob"*) echo {};; esac\n""").chmod(0o755)
    project.env |= {"PATH": f"{project.folder}/bin:/usr/bin:/bin"}
    handle = project.launch("submit", project.spec(run="true", **on_gpus()), "--to", "k8s").stdout.strip()
    assert "waiting to start, so no rank runs" in project.launch("stacks", handle, code=1).stderr
    assert "waiting to start, and needs no resuming" in project.launch("resume", handle, code=2).stderr

    stopped = project.launch("stop", handle)
    assert "launch resume" not in stopped.stdout + stopped.stderr
    assert {"state": "stopped", "resumable": False}.items() <= project.status(handle).items()
    assert "Submit it again" in project.launch("resume", handle, code=2).stderr
