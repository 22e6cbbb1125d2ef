"""A rank's entry point: `python -m ranklaunch_worker.train RECIPE PARAMS_JSON`."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
from collections.abc import Sequence

from ranklaunch_worker import session
from ranklaunch_worker.recipes import catalog
from ranklaunch_worker.session import UsageError
from ranklaunch_worker.train.params import TrainParams

_OLDEST_MINDSPORE = (2, 5)


def main(argv: Sequence[str] | None = None) -> None:
    name, params = parse(sys.argv[1:] if argv is None else argv)

    # Only now, so that a mistake is reported without the seconds that importing MindSpore takes.
    _refuse_an_old_mindspore()
    from ranklaunch_worker.train import loop, preparation
    from ranklaunch_worker.train.collectives import connect

    group = connect(os.environ)
    session.phase("preparing")
    if group.rank == 0:
        defaults = dataclasses.asdict(type(params)())
        changed = {key: value for key, value in dataclasses.asdict(params).items() if value != defaults[key]}
        print(f"params: {json.dumps(changed, default=repr)}", flush=True)
    recipe = preparation.build(catalog.recipe_class(name), params, group)
    if params.evaluate:
        loop.evaluate(recipe, params, group)
    else:
        loop.Trainer(name, recipe, params, group).run()


def _refuse_an_old_mindspore() -> None:
    import mindspore

    if tuple(map(int, re.findall("[0-9]+", mindspore.__version__)[:2])) < _OLDEST_MINDSPORE:
        raise UsageError(
            f"recipes need MindSpore {'.'.join(map(str, _OLDEST_MINDSPORE))} or later, and this is "
            f"{mindspore.__version__}. Name a newer Python in `python`; your own scripts run with this one."
        )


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
    if problems := catalog.check_params(name, values):
        raise UsageError("; ".join(f"{parameter}: {message}" for parameter, message in problems))
    return catalog.canonical(name), catalog.params_class(name).parse(values)
