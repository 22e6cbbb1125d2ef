"""A virtual environment with one package and what it needs, linked from ours so that no network is used."""

import importlib.metadata
import subprocess
import sys

from packaging.requirements import Requirement


def venv_with(package, folder, python=sys.executable):
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    [site_packages] = folder.glob("lib/python*/site-packages")
    wanted = [package]
    for name in wanted:
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / top).exists():
                (site_packages / top).symlink_to(distribution.locate_file(top))
        for requirement in map(Requirement, distribution.requires or ()):
            is_needed = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if is_needed and requirement.name not in wanted:
                wanted.append(requirement.name)
    for absent in {"ray", "mindspore", "ranklaunch", "ranklaunch_worker"} - {package}:
        probe = subprocess.run(
            [folder / "bin" / "python", "-c", f"import {absent}"], capture_output=True, cwd="/"
        )
        assert probe.returncode, f"{absent} must not be there"
    return folder
