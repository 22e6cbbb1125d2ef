"""Inputs and the mirror, against a real S3 server on a host of its own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from network import Network

from harness import ROOT, Project, wait_until

pytestmark = pytest.mark.cluster
WEED = Path(sys.prefix) / "seaweedfs" / "bin" / "weed"  # scripts/test installs it
KEYS = {"accessKey": "tester", "secretKey": "not-a-real-secret"}


class Store:
    def __init__(self, network):
        self.network, self.host = network, network.add_host("store")
        identities = {
            "identities": [
                {"name": "tester", "credentials": [KEYS], "actions": ["Admin", "Read", "Write", "List"]}
            ]
        }
        self.host.run(f"echo '{json.dumps(identities)}' > {self.host.scratch}/s3.json")
        options = [
            f"-dir={self.host.scratch}",
            f"-ip={self.host.address}",
            "-s3",
            f"-s3.config={self.host.scratch}/s3.json",
        ]
        options += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        self.server = subprocess.Popen(
            [*self.host.prefix, WEED, "server", *options], stderr=subprocess.DEVNULL
        )
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.host.address}:8333",
            "AWS_ACCESS_KEY_ID": KEYS["accessKey"],
            "AWS_SECRET_ACCESS_KEY": KEYS["secretKey"],
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        wait_until(lambda: ":8333 " in self.host.run("ss -ltn"), "the store listens")
        self.client("fs.mkdir('bucket')")

    def client(self, statements):
        program = f"import json, s3fs; fs = s3fs.S3FileSystem(); {statements}"
        command = [*self.host.prefix, sys.executable, "-c", program]
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, text=True, check=True).stdout

    def mirrored_steps(self, url):
        found = self.client(f"print(json.dumps(fs.glob('{url}/checkpoints/*/manifest.json')))")
        return sorted(int(path.split("/")[-2]) for path in json.loads(found))


@pytest.fixture(scope="module")
def store():
    with Network() as network:
        made = Store(network)
        made.a, made.b = network.add_host("a"), network.add_host("b")
        yield made
    made.server.wait()


@pytest.fixture
def user(project, store):
    project.prefix = store.a.prefix
    project.env |= store.env | {
        "LAUNCH_SSH": store.network.ssh,
        "LAUNCH_CACHE_DIR": f"{store.a.scratch}/cache",
    }
    return project


def test_a_run_outlasts_an_outage_and_resumes_from_the_store_on_another_machine(user, store, tmp_path):
    command = "python stepper.py --steps ${params.steps} --every 25 --bytes 600000"
    spec = user.spec(
        "stepper.py", run=command, params={"steps": 10**6}, framework="none", storage="s3://bucket/runs"
    )
    job = user.start(spec, "--run-dir", "run")
    url = user.await_steps()["mirror"]
    wait_until(lambda: store.mirrored_steps(url), "a checkpoint is mirrored during the run")

    store.host.run("ip address flush dev eth0")
    behind = user.await_status(lambda _: "the mirror is falling behind" in job.console.read_text())
    user.await_steps(behind["step"] + 100)
    store.host.run(f"ip address add {store.host.address}/24 dev eth0")
    user.await_status(lambda _: "the mirror has caught up" in job.console.read_text())
    user.launch("stop", "run")
    steps = [checkpoint["step"] for checkpoint in user.status("run")["checkpoints"]]
    assert store.mirrored_steps(url) == steps
    user.finish(job, 143)
    first_output = user.output(1, "run")
    shutil.rmtree(user.folder)

    other = Project(tmp_path / "other")
    try:
        other.prefix, other.env = store.b.prefix, other.env | store.env
        assert other.status(url)["state"] == "stopped"
        other.launch("resume", url, "--set", f"params.steps={steps[-1] + 30}")
        assert (
            other.output(1, url)
            == f"{first_output}resumed step {steps[-1]} of rank 0\nleft at step {steps[-1] + 30}\n"
        )
        assert other.status(url)["state"] == "succeeded"
    finally:
        other.close()


SAVING_TWICE = """
import os, sys
from pathlib import Path

sys.path.append(sys.argv[1])
from ranklaunch import api
from ranklaunch.store.mirror import Mirror
from ranklaunch.store.objects import Location
from views.written_run import WrittenRun

run, url = WrittenRun(Path("run")), "s3://bucket/twice"
run.writer.record_start({}, {})
mirror = Mirror(run.run, Location(url, os.environ))
mirror.beat()
reader = api.open_run(url)
for word in (b"old", b"new"):
    run.checkpoint(7, {"net.ckpt": word, word.decode(): b""})
    mirror.push(everything=True)
    folder = reader.checkpoint()
    print((folder / "net.ckpt").read_text(), *sorted(os.listdir(folder)))
print(*sorted(name for name in mirror.location.files() if name.startswith("checkpoints/")))
"""


def test_a_checkpoint_that_is_saved_again_replaces_the_one_in_the_bucket_and_in_a_copy(user):
    command = [*user.prefix, sys.executable, "-c", SAVING_TWICE, ROOT / "tests"]
    assert subprocess.check_output(command, cwd=user.folder, env=user.env, text=True).splitlines() == [
        "old manifest.json net.ckpt old",
        "new manifest.json net.ckpt new",
        "checkpoints/7/manifest.json checkpoints/7/net.ckpt checkpoints/7/new",
    ]


def test_inputs_are_staged_once_on_each_node_and_cached(user, store, ray_python):
    files = "{'bucket/data/a/1.txt': b'one', 'bucket/data/empty': b'', "
    files += "'bucket/data/big': bytes(range(256)) * 40000}"
    store.client(f"fs.pipe({files})")
    store.b.start_sshd()
    command = "cd ${inputs.data}; cat a/1.txt empty ${inputs.one}; cksum < big"
    inputs = {"data": "s3://bucket/data", "one": "obs://bucket/data/a/1.txt"}
    spec = user.spec(run=command, inputs=inputs, framework="none")
    arguments = (spec, "--hosts", "a,b", "--hosts-python", ray_python)
    checksum = subprocess.run("cksum", input=bytes(range(256)) * 40000, capture_output=True).stdout.decode()

    assert "inputs.data (3 file(s), 10.2 MB): staging on 2 node(s)" in user.launch(*arguments).stderr
    assert [user.output(rank) for rank in (0, 3)] == [f"oneone{checksum}"] * 2
    store.client("fs.pipe('bucket/data/a/1.txt', b'two')")
    user.launch(*arguments)
    assert "inputs.data (3 file(s), 10.2 MB): cached" in user.launch(*arguments).stderr
    assert user.output(3) == f"twotwo{checksum}"


@pytest.mark.parametrize(
    ("override", "env", "code", "words"),
    [
        ("storage=s3://no-such-bucket/runs", {}, 2, "does not exist"),
        ("inputs.data=s3://bucket/no-such-folder", {}, 2, "does not exist"),
        ("storage=s3://bucket/runs", {"AWS_SECRET_ACCESS_KEY": "wrong"}, 1, "AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_a_store_that_cannot_be_used_is_one_message_before_the_start(user, override, env, code, words):
    done = user.launch(user.spec(run="true"), "--set", override, env=env, code=code)
    assert done.stderr.count("\n") == 1
    assert words in done.stderr
    assert not (user.folder / "runs").exists()
