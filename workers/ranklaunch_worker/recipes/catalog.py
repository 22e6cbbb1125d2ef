"""Recipes by name. A built-in one can be checked without MindSpore; `module:Class` must be imported."""

from __future__ import annotations

import importlib
import inspect
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.options import spelling_of, suggestion
from ranklaunch_worker.train.params import Problem, TrainParams

if TYPE_CHECKING:
    from ranklaunch_worker.train.recipe import Recipe

# A folder here has the class in recipe.py, and CLASSParams in params.py.
RECIPES = {
    "digits": "Digits",
    "resnet50": "ResNet50",
    "midas": "Midas",
    "centerface": "CenterFace",
    "pix2pix": "Pix2Pix",
}
_OWN = re.compile(r"(?!\d)\w+(\.\w+)*:\w+")


def is_own(name: str) -> bool:
    return bool(_OWN.fullmatch(name))


def canonical(name: str) -> str:
    """A built-in recipe's name in its own letter case; any other name as it is."""
    return spelling_of(name, RECIPES) or name


def params_class(name: str) -> type[TrainParams]:
    if is_own(name):
        return recipe_class(name).Params
    found: type[TrainParams] = _built_in(name, "params", "Params")
    return found


def recipe_class(name: str) -> type[Recipe]:
    found: type[Recipe] = _users_class(name) if is_own(name) else _built_in(name, "recipe", "")
    return found


def check_params(recipe: str, params: Mapping[str, object]) -> list[Problem]:
    """(parameter name, message) for each mistake. An unknown recipe is reported under the name `recipe`."""
    try:
        return params_class(recipe).check(params)
    except UsageError as error:
        return [("recipe", str(error))]


def _built_in(name: str, module: str, suffix: str) -> Any:
    name = canonical(name)
    if name not in RECIPES:
        hint = (
            suggestion(name.lower(), RECIPES) or f"; choose from {', '.join(RECIPES)}, or write module:Class"
        )
        if ".py" in name or "/" in name:
            hint = "; for the class Net in models/net.py, write models.net:Net"
        raise UsageError(f"unknown recipe '{name}'{hint}")
    package = importlib.import_module(f"ranklaunch_worker.recipes.{name}.{module}")
    return getattr(package, RECIPES[name] + suffix)


def _users_class(name: str) -> Any:
    module_name, _, class_name = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        file = module_name.removesuffix(".py").replace(".", "/")
        remedy = "Leave out the .py" if module_name.endswith(".py") else f"Put {file}.py in the workdir"
        raise UsageError(f"there is no module {module_name}. {remedy}") from None
    from ranklaunch_worker.train.recipe import Recipe

    found = getattr(module, class_name, None)
    if found is None:
        raise UsageError(f"{module.__file__} has no {class_name}{suggestion(class_name, vars(module))}")
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise UsageError(f"{name} must be a subclass of ranklaunch_worker.train.Recipe")
    if inspect.isabstract(found):
        raise UsageError(f"{name} lacks {' and '.join(sorted(found.__abstractmethods__))}: write that method")
    if "__dataclass_fields__" not in vars(found.Params) or not issubclass(found.Params, TrainParams):
        raise UsageError(f"{name}.Params must be a subclass of TrainParams with @dataclass(frozen=True)")
    return found
