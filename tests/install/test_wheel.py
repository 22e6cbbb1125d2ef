"""A wheel holds all that an installation needs. scripts/check-install goes on to install and train."""

import os
import shutil
import subprocess
import sys
import zipfile

from harness import ROOT

PLACES = {
    "launcher/ranklaunch": "ranklaunch",
    "workers/ranklaunch_worker": "ranklaunch_worker",
    "jobs": "ranklaunch/examples/bundled",
}


def test_the_wheel_holds_code_assets_jobs_and_licence(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    for name in ("launcher", "workers", "jobs"):
        leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info", "runs")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=leftovers)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"{package}/{file.relative_to(source / folder)}"
        for folder, package in PLACES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    (source / "jobs/runs/old/work").mkdir(parents=True)
    (source / "jobs/runs/old/work/private.py").touch()

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        names = wheel.namelist()
        wheel.extractall(installed)
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert "LICENSE" in {os.path.basename(name) for name in names if ".dist-info/" in name}

    shutil.rmtree(source)
    init = [sys.executable, "-m", "ranklaunch", "init", "own_recipe_2p", "--dir", tmp_path / "new"]
    subprocess.run(init, cwd=installed, check=True)
    assert (tmp_path / "new/own_recipe/denoiser.py").is_file()
