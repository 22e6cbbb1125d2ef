"""The kinds of job that are struck, and what each must end with."""

import contextlib
import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness import BIN, PATIENCE, free_port

INTERVAL = 8
STEP_LIMIT = 6
START_LIMIT = 40
_SCRIPT = "augmented.py"


@dataclass(frozen=True)
class Kind:
    trainer: str  # recipe, Model.train or job.steps
    is_auto: bool = False  # else it saves every INTERVAL steps

    def __str__(self):
        return self.trainer + (", every: auto" if self.is_auto else "")


KINDS = [
    Kind(trainer, is_auto) for is_auto in (False, True) for trainer in ("recipe", "Model.train", "job.steps")
]


class Job:
    """Made by running it undisturbed: under the launcher, and a script under msrun too."""

    def __init__(self, project, kind, faults):
        self._project, self.kind = project, kind
        name = f"{kind.trainer}-{int(kind.is_auto)}"
        steps = (70 if kind.is_auto else 30) * (faults + 1)
        fields = {
            "retry": {"max": faults, "without_progress": faults + 1, "backoff": "0.1s"},
            "timeouts": {"step": STEP_LIMIT, "start": START_LIMIT},
            "storage": str(project.folder / "store"),
            "checkpoints": {"every": "auto" if kind.is_auto else INTERVAL},
        }
        plain = [
            "--set",
            "checkpoints.keep=1000",
            "--set",
            "storage=null",
            "--set",
            f"checkpoints.every={INTERVAL}",
        ]
        if kind.trainer == "recipe":
            net = {"width": 512, "batch_norm": True, "dropout": 0.2, "lr": 0.02}
            fields |= {"recipe": "digits", "params": net | {"steps": steps}}
        else:
            script = f"{_SCRIPT} --epochs {steps // 10} --width 512" + " --loop" * (
                kind.trainer == "job.steps"
            )
            fields |= {"run": f"python {script} --pause ${{params.pause}}", "params": {"pause": 0.03}}
            plain += ["--set", "params.pause=0"]
        self.spec = project.spec(_SCRIPT, file=f"{name}.yaml", **fields)
        self._undisturbed = f"undisturbed-{name}"
        project.launch(self.spec, "--run-dir", self._undisturbed, *plain)
        self._expected = self._end_of(self._undisturbed)
        if kind.trainer != "recipe":
            under_msrun(project, shlex.split(script))
            assert self._end_of(None) == self._expected, "undisturbed, it differs from the run under msrun"

    def check_end(self, run):
        assert self._end_of(run) == self._expected, "the end differs from the undisturbed run's"

    def check_weights(self, run):
        """Those that the run holds now, at the steps at which the undisturbed run saved too."""
        expected = hashes(self._project.folder / self._undisturbed)
        for step, files in hashes(self._project.folder / run).items():
            for name in files.keys() & expected.get(step, {}).keys():
                is_timed = name.endswith(("training.json", "extras.pkl"))
                assert is_timed or files[name] == expected[step][name], f"{name} of step {step} differs"

    def _end_of(self, run):
        if self.kind.trainer == "recipe":
            folder = Path(self._project.status(run)["checkpoints"][-1]["path"])
            return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "manifest.json"}
        return take_weights(self._project)


def under_msrun(project, arguments):
    options = ["--worker_num=2", "--local_worker_num=2", f"--master_port={free_port()}", "--join=True"]
    env = project.env | {"PATH": f"{BIN}:{project.env['PATH']}"}
    command = [BIN / "msrun", *options, *arguments]
    subprocess.run(command, cwd=project.folder, env=env, check=True, capture_output=True, timeout=PATIENCE)


def take_weights(project):
    """What the script's ranks wrote at their end. It is removed, so that the next run must write it anew."""
    files = [project.folder / "weights" / f"{rank}.bin" for rank in range(2)]
    found = [file.read_bytes() for file in files]
    for file in files:
        file.unlink()
    return found


def hashes(run):
    """By step and name, from the manifests. A restart checks the files against them."""
    found = {}
    for manifest in run.glob("checkpoints/[0-9]*/manifest.json"):
        with contextlib.suppress(FileNotFoundError):  # pruned meanwhile
            files = json.loads(manifest.read_text())["files"]
            found[manifest.parent.name] = {file["name"]: file["sha256"] for file in files}
    return found
