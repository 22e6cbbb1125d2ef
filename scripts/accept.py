"""Tries a server: the doctor's all-reduce, the digits recipe, and a killed rank. It ends in one report."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_SPEC = Path(__file__).parent.parent / "jobs" / "digits_2p.yaml"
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
    job = [str(_SPEC), "--set", "params.deterministic=true", *options]

    doctor = _launch("doctor", *job, "--report", str(args.report), stdout=None)
    if doctor.returncode > 1:  # bad options, which it has explained
        sys.exit(doctor.returncode)
    report = json.loads(args.report.read_text())
    results: dict[str, dict[str, Any]] = {"doctor": {"passed": doctor.returncode == 0}}
    for name, check in (("digits", _train), ("killed rank", _drill)):
        if all(result["passed"] for result in results.values()):
            results[name] = check(job)
    args.report.write_text(json.dumps(report | {"acceptance": results}, indent=1) + "\n")

    for name, result in results.items():
        print(f"{'passed' if result['passed'] else 'FAILED':<8}{name}")
    print(f"device: {report.get('device')}; the report is in {args.report}")
    sys.exit(not all(result["passed"] for result in results.values()))


def _train(job: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="accept-") as folder:
        _launch(*job, "--run-dir", folder, stdout=None)
        status = json.loads(_launch("status", folder, "--json").stdout or "{}")
    has_learnt = float(status.get("metrics", {}).get("val/top1", 0)) >= _LEAST_ACCURACY
    kept = {key: status.get(key) for key in ("state", "cause", "replicas", "metrics", "pace")}
    return {"passed": kept["state"] == "succeeded" and has_learnt, **kept}


def _drill(job: list[str]) -> dict[str, Any]:
    outcome = json.loads(
        _launch("drill", *job, "--set", "params.checkpoint_every=10", "--json").stdout or "{}"
    )
    return {"passed": outcome.get("verdict") == "exact", **outcome}


def _launch(*words: str, stdout: int | None = subprocess.PIPE) -> subprocess.CompletedProcess[str]:
    return subprocess.run([Path(sys.executable).with_name("launch"), *words], stdout=stdout, text=True)


main()
