"""The built-in recipes by name. Cheap to import: the launcher checks a job with it before anything starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ranklaunch_worker.recipes.digits.params import DigitsParams
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.train.options import suggestion
from ranklaunch_worker.train.params import TrainParams


@dataclass(frozen=True)
class Entry:
    params: type[TrainParams]
    target: str  # module:Class, named rather than imported because it needs MindSpore


RECIPES: Mapping[str, Entry] = {
    "digits": Entry(DigitsParams, "ranklaunch_worker.recipes.digits.recipe:Digits"),
    "resnet50": Entry(ResNet50Params, "ranklaunch_worker.recipes.resnet50.recipe:ResNet50"),
}


def check_params(recipe: str, params: Mapping[str, object]) -> list[tuple[str, str]]:
    """(parameter name, message) for each mistake. An unknown recipe is reported under the name `recipe`."""
    if recipe not in RECIPES:
        hint = suggestion(recipe, RECIPES) or f"; choose from {', '.join(RECIPES)}"
        return [("recipe", f"unknown recipe '{recipe}'{hint}")]
    return RECIPES[recipe].params.check(params)
