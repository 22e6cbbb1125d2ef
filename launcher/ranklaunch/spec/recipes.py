"""Checking a recipe and its params before anything starts."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from ranklaunch.spec import own_recipe
from ranklaunch.spec.model import JobSpec
from ranklaunch_worker.recipes import catalog


def param_problems(spec: JobSpec, recipe: str) -> list[tuple[str, str]]:
    """(parameter, message) for each mistake; the parameter is `recipe` if that is the trouble."""
    if not catalog.is_own(recipe):
        return catalog.check_params(recipe, spec.params)
    return _asked_of_the_ranks_python(spec, recipe)


def reads_workdir(spec: JobSpec) -> bool:
    """Whether the job needs its workdir: a built-in recipe does only for a file that it names."""
    if spec.recipe not in catalog.RECIPES:
        return True
    paths = [spec.params.get(name) for name in catalog.params_class(spec.recipe).path_names()]
    return any(isinstance(path, str) and not path.startswith(("/", "~", "${")) for path in paths) or any(
        Path(source).is_relative_to(spec.workdir) for source in spec.inputs.values()
    )


def _asked_of_the_ranks_python(spec: JobSpec, recipe: str) -> list[tuple[str, str]]:
    """Where that gives no verdict, as it cannot before `setup`, the ranks check for themselves."""
    python = shutil.which(spec.python or sys.executable)
    if python is None or not os.path.isdir(spec.workdir):
        return []
    try:
        setting = own_recipe.Setting(recipe, python, spec.workdir, os.environ | spec.env)
        problems = own_recipe.problems(setting, spec.params)
    except (OSError, ValueError):
        return []
    # `setup` may yet put the module on the path.
    return [
        problem for problem in problems if not (spec.setup and problem[1].startswith("there is no module"))
    ]
