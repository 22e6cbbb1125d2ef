"""Tries a server: the doctor's all-reduce, training on digits, and a killed rank. It ends in one report."""

import argparse
import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

_SPEC = {
    "name": "accept",
    "run": "python accept_digits.py",
    "resources": {"ranks_per_node": 2},
    "checkpoints": {"every": 10},
    "metrics": {"patterns": [r"right: (?P<val__top1>\S+)"]},
}
_LEAST_ACCURACY = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/accept",
        description=__doc__,
        epilog="Other options go to launch, such as -n 8, --hosts a,b or --set setup='source set_env.sh'.",
        allow_abbrev=False,
    )
    parser.add_argument("--report", type=Path, default=Path("ranklaunch-report.json"), metavar="FILE")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory(prefix="accept-") as folder:
        _accept([_write_the_job(Path(folder)), *options], args.report)


def _write_the_job(folder: Path) -> str:
    """The data goes with it, as the ranks' Python may lack scikit-learn."""
    images, labels = importlib.import_module("sklearn.datasets").load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    np.savez(folder / "digits.npz", (images[order] / 16).astype(np.float32), labels[order].astype(np.int32))
    shutil.copy(Path(__file__).with_name("accept_digits.py"), folder)
    (folder / "job.yaml").write_text(json.dumps(_SPEC))
    return str(folder / "job.yaml")


def _accept(job: list[str], file: Path) -> None:
    doctor = _launch("doctor", *job, "--report", str(file), stdout=None)
    if doctor.returncode > 1:  # bad options, which it has explained
        sys.exit(doctor.returncode)
    report = json.loads(file.read_text())
    results: dict[str, dict[str, Any]] = {"doctor": {"passed": doctor.returncode == 0}}
    for name, check in (("digits", _train), ("killed rank", _drill)):
        if all(result["passed"] for result in results.values()):
            results[name] = check(job)
    file.write_text(json.dumps(report | {"acceptance": results}, indent=1) + "\n")

    for name, result in results.items():
        print(f"{'passed' if result['passed'] else 'FAILED':<8}{name}")
    print(f"device: {report.get('device')}; the report is in {file}")
    sys.exit(not all(result["passed"] for result in results.values()))


def _train(job: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="accept-") as folder:
        _launch(*job, "--run-dir", folder, stdout=None)
        status = json.loads(_launch("status", folder, "--json").stdout or "{}")
    has_learnt = float(status.get("metrics", {}).get("val/top1", 0)) >= _LEAST_ACCURACY
    kept = {key: status.get(key) for key in ("state", "cause", "replicas", "metrics", "pace")}
    return {"passed": kept["state"] == "succeeded" and has_learnt, **kept}


def _drill(job: list[str]) -> dict[str, Any]:
    outcome = json.loads(_launch("drill", *job, "--json").stdout or "{}")
    return {"passed": outcome.get("verdict") == "exact", **outcome}


def _launch(*words: str, stdout: int | None = subprocess.PIPE) -> subprocess.CompletedProcess[str]:
    return subprocess.run([Path(sys.executable).with_name("launch"), *words], stdout=stdout, text=True)


main()
