"""Jobs on machines that are less kind than a developer's. Each job meets several conditions at once."""

import json
import os
import select
import shlex
import shutil
import socket
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from harness import ROOT, Project

ORDINARY_UID = 54321  # without an entry in /etc/passwd, as in many containers
FEW_FILES = ["prlimit", "--nofile=256:256"]
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
SCRIPT = """
import json, os, pathlib, resource, tempfile
import mindspore as ms
from mindspore.communication import init
import ranklaunch_worker as job

ms.set_device("CPU")
init()
total = ms.ops.AllReduce()(ms.Tensor([1.0 + int(os.environ["RANK_ID"])]))
job.report(1, total=total)
with job.checkpoint(1) as folder:
    (folder / "权重 1.txt").write_bytes(pathlib.Path("数据 1.txt").read_bytes())
seen = {
    "proxy": os.environ["https_proxy"],
    "temp": tempfile.gettempdir(),
    "files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    "may_write_home": os.access(pathlib.Path.home(), os.W_OK),
}
pathlib.Path("结果 1.json").write_text(json.dumps(seen))
"""


@pytest.fixture
def machine():
    """Not under pytest's own folder, which only its owner may enter."""
    top = Path(tempfile.mkdtemp(prefix="machine-", dir="/tmp"))
    top.chmod(0o755)
    project = Project(top / "我的 项目 (1)")
    project.home, project.disk = top / "home", top / "共享 disk"
    deep = project.disk.joinpath(*["a-deep-temporary-folder"] * 9)
    for folder in (project.home, deep):
        folder.mkdir(parents=True)
    project.env = {name: value for name, value in project.env.items() if not name.startswith("XDG_")}
    project.env |= {"HOME": str(project.home), "TMPDIR": str(deep)}
    project.env["LAUNCH_RUNS_DIR"] = str(project.disk / "runs")
    yield project
    project.close()
    for folder in (project.folder, project.home):
        folder.chmod(0o755)
    shutil.rmtree(top)


def make_read_only(*folders):
    for folder in folders:
        for file in folder.iterdir():
            file.chmod(0o444)
        folder.chmod(0o555)


def in_namespaces(*commands):
    """With a network, a host name and mounts of its own, which end with the command."""
    script = "; ".join(["set -e", *commands, 'exec "$@"'])
    return ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh"]


def mounts_that_show_the_installation(stage):
    """Python may lie in root's home. An empty folder covers that, and only what is needed shows in it."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    binds, covers, returns = [], {}, []
    for number, path in enumerate(needed):
        closed = [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]
        if closed:
            held, place = shlex.quote(f"{stage}/{number}"), shlex.quote(str(path))
            binds.append(f"mkdir -p {held}; mount --rbind {place} {held}")
            covers[closed[-1]] = f"mount -t tmpfs -o mode=755 tmpfs {shlex.quote(str(closed[-1]))}"
            returns.append(f"mkdir -p {place}; mount --rbind {held} {place}")
    return ["umask 022", *binds, *covers.values(), *returns]


def test_a_script_with_read_only_folders_a_proxy_a_deep_temporary_folder_and_few_files(machine):
    machine.write("训练 脚本.py", SCRIPT)
    machine.write("数据 1.txt", "weights")
    spec = machine.spec(file="任务 1.yaml", run="python '训练 脚本.py'", cwd="per_rank", outputs=["*.json"])
    make_read_only(machine.folder, machine.home)
    without_privileges = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    machine.prefix = [*FEW_FILES, *without_privileges]

    refusal = machine.launch(spec, env={"LAUNCH_RUNS_DIR": ""}, code=2).stderr
    assert "cannot write the run folder" in refusal and "LAUNCH_RUNS_DIR" in refusal

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        machine.env = {name: value for name, value in machine.env.items() if name.lower() != "no_proxy"}
        machine.env |= {name: url for lower in PROXY_VARIABLES for name in (lower, lower.upper())}
        machine.launch(spec)
        status = machine.status()
        assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)

    assert [point["value"] for point in machine.metrics("total")] == [3, 3]
    assert Path(status["checkpoints"][0]["path"], "权重 1.txt").read_text() == "weights"
    seen = json.loads(Path(status["path"], "outputs/rank-1/结果 1.json").read_text())
    assert seen == {"proxy": url, "temp": machine.env["TMPDIR"], "files": 256, "may_write_home": False}
    assert os.listdir(machine.env["TMPDIR"]) == [] and machine.processes() == []


@pytest.mark.cluster
def test_a_recipe_of_an_ordinary_user_without_a_network_or_a_name_that_resolves(machine):
    spec = machine.spec(recipe="digits", params={"steps": 4, "width": 8})
    make_read_only(machine.folder, machine.home)
    for folder in (machine.disk, *machine.disk.rglob("*")):
        os.chown(folder, ORDINARY_UID, ORDINARY_UID)
    machine.prefix = [
        *in_namespaces(
            "ip link set lo up",
            "hostname nowhere.invalid",
            *mounts_that_show_the_installation(machine.temp),
        ),
        *FEW_FILES,
        *["setpriv", f"--reuid={ORDINARY_UID}", f"--regid={ORDINARY_UID}", "--clear-groups"],
    ]
    machine.launch(spec)

    status = machine.status()
    assert (status["step"], status["replicas"]) == (4, "identical")
    assert [row["host"] for row in status["ranks"]] == ["nowhere.invalid"] * 2
    folder = Path(status["path"]).stat()
    assert (folder.st_uid, stat.S_IMODE(folder.st_mode)) == (ORDINARY_UID, 0o700)
    assert machine.processes() == []


def test_an_open_file_limit_that_is_too_low_for_ray_is_named(machine):
    machine.prefix = ["prlimit", "--nofile=48:48"]
    done = machine.launch(machine.spec(run="true"), code=1)
    assert "ulimit -n" in done.stdout + done.stderr and "Traceback" not in done.stderr


@pytest.mark.cluster
@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_loopback_that_is_down_is_named(machine, command):
    machine.prefix = in_namespaces()
    done = machine.launch(command, machine.spec(run="true"), code=1)
    assert "ip link set lo up" in done.stdout + done.stderr and "Traceback" not in done.stderr
