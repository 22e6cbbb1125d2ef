"""Nothing that was released is removed or renamed. Additions pass; to promise them too, run

ADD_PROMISES=1 .venv/bin/pytest tests/promises/test_public_names.py

which only ever adds lines to the lists in promised/.
"""

import dataclasses
import json

import pytest
import surface

from ranklaunch import api
from ranklaunch.control.stragglers import Straggler

SCRIPT = """
import os, time
import ranklaunch_worker as job

is_first = os.environ["LAUNCH_ATTEMPT"] == "1"
for step in range(1, 3) if is_first else range(3, 20):
    job.report(step, loss=1 / step)
    time.sleep(0.1)  # a pace needs steps that span a second
job.report_image(step, "sample", [[0.5]])
with job.checkpoint(step) as folder:
    (folder / "model.ckpt").write_text("weights")
raise ValueError("the end")
"""


@pytest.mark.parametrize(
    "topic", ["python_names", "commands", "spec_fields", "recipe_params", "rank_variables"]
)
def test_the_promised_names_are_still_there(topic):
    assert surface.broken(topic, getattr(surface, topic)()) == []


@pytest.mark.starts_ray
def test_a_new_run_still_has_the_promised_json_keys(project):
    project.write("train.py", SCRIPT)
    spec = project.spec(ranks=1, run="python train.py", framework="none", retry={"max": 1, "backoff": 0})
    project.launch(spec, code=1)
    status = project.status()
    run = api.open_run(status["path"])
    assert json.loads(project.launch("ls", "--json").stdout) == [status]
    straggler = dict.fromkeys(field.name for field in dataclasses.fields(Straggler))
    documents = {
        "status": status | {"stragglers": [straggler]},
        "metrics": project.metrics("loss"),
        "api metrics": run.metrics(),
        "api logs": run.logs(),
        "manifest": json.loads((run.checkpoint() / "manifest.json").read_text()),
        **{name: json.loads((run.path / f"{name}.json").read_text()) for name in ("run", "start")},
    }
    for event in map(json.loads, (run.path / "events.jsonl").read_text().splitlines()):
        documents[f"{event['kind']} event"] = event
    opaque = ("metrics", "scores", "code", "packages")
    lines = [line for name, data in documents.items() for line in surface.keys(name, data, opaque)]
    assert surface.broken("json_keys", lines) == []


def released(spec, run_dir=None): ...


@pytest.mark.parametrize(
    ("later", "is_kept"),
    [
        (lambda spec=None, run_dir=None, more=None, *, new=None: 0, True),
        (lambda spec: 0, False),
        (lambda spec, folder=None: 0, False),
        (lambda spec, more=None, run_dir=None: 0, False),
        (lambda spec, *, run_dir=None: 0, False),
        (lambda spec, run_dir=None, *, new: 0, False),
    ],
    ids=["added", "removed", "renamed", "moved", "made a keyword", "newly needed"],
)
def test_only_additions_keep_a_signature_s_promises(later, is_kept):
    assert (
        surface.missing(surface.arguments("f", released), set(surface.arguments("f", later))) == []
    ) == is_kept
