"""A rank's entry point: `python -m ranklaunch_worker.train RECIPE PARAMS_JSON`."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Sequence

from ranklaunch_worker import session
from ranklaunch_worker.recipes.catalog import RECIPES, check_params
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.params import TrainParams


def main(argv: Sequence[str] | None = None) -> None:
    name, params = parse(sys.argv[1:] if argv is None else argv)

    # Only now, so that a mistake is reported without the seconds that importing MindSpore takes.
    from ranklaunch_worker.train.collectives import connect
    from ranklaunch_worker.train.loop import Trainer

    group = connect(os.environ)
    session.phase("preparing")
    module, _, class_name = RECIPES[name].target.partition(":")
    recipe = getattr(importlib.import_module(module), class_name)(params)
    Trainer(name, recipe, params, group).run()


def parse(argv: Sequence[str]) -> tuple[str, TrainParams]:
    if len(argv) != 2:
        raise UsageError("usage: python -m ranklaunch_worker.train RECIPE PARAMS_JSON")
    name, text = argv
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise UsageError(f'the parameters must be a JSON object such as {{"steps": 20}}, not {text!r}')
    if problems := check_params(name, values):
        raise UsageError("; ".join(f"{parameter}: {message}" for parameter, message in problems))
    return name, RECIPES[name].params.parse(values)
