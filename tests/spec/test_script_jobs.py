"""`launch -n 8 train.py ARGS...`: a job without a spec file."""

import json
import shlex
from pathlib import Path

import click
import pytest

from ranklaunch.cli import job_line
from ranklaunch.cli.main import launch
from ranklaunch.errors import InputError

AWKWARD = ["--help", "--set", "a=b", "-n", "", " two  words ", "$HOME", "--", "010", "null", "a \nb\\", "é"]
AWKWARD += ["${params.x}", "${inputs.${params.x}}", "${HOME}", "--nproc_per_node=2", "word " * 400]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    write({"train.py": "import mindspore", "job.yaml": "run: x"})
    return tmp_path / "code"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def spec_of(line):
    command = job_line.command("run")(lambda line: specs.append(line.load()))
    specs = []
    command.main(shlex.split(line), standalone_mode=False)
    return specs[0]


def refusal(line):
    with pytest.raises((InputError, click.UsageError)) as caught:
        launch.main(shlex.split(line), standalone_mode=False)
    assert caught.value.exit_code == 2
    return caught.value.format_message() if isinstance(caught.value, click.UsageError) else str(caught.value)


def test_the_spec_of_a_script(folder, capsys):
    spec = spec_of("-n 8 --set retry.max=2 train.py --lr 1e-2")
    assert (spec.name, spec.workdir, spec.run) == (
        "train",
        str(folder),
        ["python", "train.py", "--lr", "1e-2"],
    )
    assert (spec.resources.ranks_per_node, spec.retry.max, spec.params) == (8, 2, {})
    assert capsys.readouterr().err == "launch: framework mindspore: train.py imports mindspore\n"
    assert spec_of("train.py -n 8").resources.ranks_on_each_node == 1
    assert spec_of("-n8 -- train.py -- a").run == ["python", "train.py", "--", "a"]
    assert spec_of("--set name=a.py train.py").name == "a.py"


def test_options_may_follow_a_spec_file():
    spec = spec_of("job.yaml --set python=a.py -n 3")
    assert (spec.run, spec.python, spec.resources.ranks_per_node) == ("x", "a.py", 3)


def test_a_module():
    write({"pkg/fit/__main__.py": "from .. import net", "pkg/net.py": "import paddle"})
    spec = spec_of("-n 2 -m pkg.fit --help")
    assert (spec.name, spec.framework, spec.run) == ("fit", "paddle", ["python", "-m", "pkg.fit", "--help"])
    assert spec_of("-m mindformers.tools.run").framework == "mindspore"


def test_where_the_script_lies(folder, capsys):
    write({"../other.py": "", "out/made.py": "", ".gitignore": "out", "-x.py": ""})
    (folder.parent / "link").symlink_to(folder)
    for path in (folder / "train.py", "./train.py", "../code/train.py", folder.parent / "link/train.py"):
        assert spec_of(str(path)).run[1] == "train.py"
    assert spec_of("--set workdir=.. train.py").run[1] == "code/train.py"
    assert spec_of("-- -x.py").run[1] == "./-x.py"
    assert "nodes" not in capsys.readouterr().err
    assert spec_of("../other.py").run[1] == str(folder.parent / "other.py")
    assert "other nodes need it at that path" in capsys.readouterr().err
    assert spec_of("out/made.py").run[1] == "out/made.py"
    assert "other nodes do not get it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "remark"),
    [
        ({"a.py": "def f():\n  from torch.nn import Linear"}, "torch: a.py imports torch"),
        ({"a.py": "import os, mindcv as m"}, "mindspore: a.py imports mindcv"),
        ({"a.py": "import b", "b.py": "import a, c.d", "c/d.py": "import paddle"}, "paddle: c/d.py"),
        (
            {"a.py": "from b import *", "b/__init__.py": "from .c import x", "b/c.py": "import timm"},
            "torch: b/c.py",
        ),
        ({"t/a.py": "import b", "t/b.py": "import deepspeed"}, "torch: t/b.py"),
        ({"a.py": "from transformers import (\n  x)\nsyntax of tomorrow"}, "torch: a.py"),
        ({"a.py": "# import torch\n'import paddle'\nimport torchy\nfrom ........... import x"}, "none: "),
        (
            {"s/a.sh": '# torchrun train.py\npython "$(dirname $0)/b.py"', "s/b.py": "import torch"},
            "torch: s/b.py",
        ),
        ({"s/a.sh": "pkill msrun\necho use torchrun here\npython $ROOT/train.py"}, "mindspore: train.py"),
        ({"a.sh": "pip install \\\n deepspeed timm\npython train.py"}, "mindspore: train.py"),
        ({"a.sh": "python -m b --mode torchrun --x", "b.py": "import paddle"}, "paddle: b.py"),
        (
            {"a.sh": "echo hello"},
            "none: found no import of one in a.sh; if it uses one, add --set framework=",
        ),
    ],
)
def test_the_framework_is_the_imported_one(files, remark, capsys):
    write(files)
    script = next(iter(files))
    spec = spec_of(script)
    assert spec.run == ["bash" if script.endswith(".sh") else "python", script]
    assert spec.framework == remark.partition(":")[0]
    assert capsys.readouterr().err.startswith(f"launch: framework {remark}")


def test_two_frameworks_need_a_choice(capsys):
    write({"a.py": "import torch, train"})
    assert "--set framework=torch or --set framework=mindspore" in refusal("a.py")
    assert spec_of("--set framework=paddle a.py").framework == "paddle"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        "torchrun --standalone train.py",
        "cd x && A=1 exec $BIN/msrun \\\n train.py",
        'CMD="msrun --join=True"',
        "if true; then timeout 1h torchrun train.py; fi",
        "python -u -m torch.distributed.run train.py",
    ],
)
def test_a_shell_script_may_not_start_a_launcher(call):
    write({"a.sh": f"#!/bin/bash\n{call}\n"})
    text = refusal("--set framework=none a.sh")
    assert text.startswith("a.sh:2 calls ") and "plain `python`" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-n 2 trian.py", "the script trian.py does not exist"),
        ("-n 0 train.py", "-n"),
        ("-n 2", "Missing argument"),
        ("--set run=x train.py", "Leave out --set run"),
        ("--set retry.mx=1 train.py", "--set retry.mx: retry.mx: unknown field"),
        ("--detatch train.py", "--detach"),
        ("-m train.py", "leave out -m"),
        ("job.yaml more", "Only a .py or .sh file takes arguments"),
        ("submit train.py --to slurm", "Options go before train.py"),
        ("doctor -n 2", "Name one"),
    ],
)
def test_bad_input(line, message):
    assert message in refusal(line)


@pytest.mark.parametrize(
    ("line", "equivalent"),
    [
        ("--nproc_per_node=8 train.py --lr 1 '' 'a b' '$X'", "-n 8 train.py --lr 1 '' 'a b' '$X'"),
        ("torchrun --standalone --nproc-per-node 2 --nnodes 1 train.py --tee 3", "-n 2 train.py --tee 3"),
        ("torchrun train.py", "train.py"),
        ("--nproc-per-node gpu train.py", "-n N train.py"),
        ("--nproc=2 --max-restarts 3 --module a.b c", "-n 2 --set retry.max=3 -m a.b c"),
        (
            "--nnodes=1:4 --rdzv_backend c10d --node-rank 0 --hosts a,b train.py",
            "--set resources.nodes=4 --set resources.min_nodes=1 --hosts a,b train.py",
        ),
        ("python -m torch.distributed.launch --nproc_per_node 2 --use_env train.py", "-n 2 train.py"),
        ("msrun train.py", "-n 8 train.py"),
        ("msrun --worker_num=2 --join=True --log_dir log python train.py", "-n 2 train.py"),
        (
            "--worker_num 16 --local_worker_num 8 --master_port 1 --node_rank -1 --join False train.py",
            "-n 8 --set resources.nodes=2 --detach train.py",
        ),
        (
            "--rank_table_file 'a b.json' --bind_core=False --cluster_time_out 9 train.py",
            "--set 'ascend.rank_table=a b.json' --set timeouts.start=9 --set ascend.bind_cpus=false train.py",
        ),
        ("--worker_num=0 train.py", "-n N train.py"),
        ("submit --to slurm --local_worker_num=4 train.py", "submit -n 4 --to slurm train.py"),
        ("-n 2 python3 -u train.py", "-n 2 train.py"),
        ("msrun", "-n 8 SCRIPT"),
    ],
)
def test_another_launchers_line_gets_its_equivalent(line, equivalent):
    assert refusal(line).splitlines()[1] == f"  launch {equivalent}"


def test_submitting(capsys):
    launch.main(shlex.split("submit --to slurm --dry-run -n 2 train.py --wait"), standalone_mode=False)
    assert "#SBATCH" in capsys.readouterr().out


@pytest.mark.in_process
def test_arguments_arrive_unchanged_and_again_on_resume(project):
    secret = "hunter2-hunter2"
    show = "import json, os, sys\njson.dump(sys.argv[1:], open('got-' + os.environ['RANK_ID'], 'w'))\n"
    project.write("show.py", show)
    ours = ["-n", 2, "--run-dir", "run", "--set", "params.lr=0.1"]
    project.launch(*ours, "show.py", *AWKWARD, "${params.lr}", "at=${checkpoint.dir}", "--password", secret)

    def got(lr):
        expected = [*AWKWARD, lr, "at=", "--password", secret]
        return all(json.loads((project.folder / f"got-{rank}").read_text()) == expected for rank in (0, 1))

    assert got("0.1")
    resume = ["resume", "run", "--set", "params.lr=0.2"]
    assert "Export PASSWORD" in project.launch(*resume, code=2).stderr
    project.launch(*resume, env={"PASSWORD": secret})
    assert got("0.2")
    stored = [path for path in (project.folder / "run").rglob("*") if path.is_file()]
    assert not [path for path in stored if secret.encode() in path.read_bytes()]
