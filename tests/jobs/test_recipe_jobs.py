"""Each recipe on two real ranks: killed and restarted, it ends as if nothing had happened."""

import importlib
import json

import pytest
from PIL import Image

from harness import ROOT
from trainer_run import contents

pytestmark = pytest.mark.in_process
KILLER = """
import os, signal, time, ranklaunch_worker as job
from ranklaunch_worker.recipes.catalog import recipe_class
Recipe = recipe_class({recipe!r})
report = job.report
def report_or_die(step, **metrics):
    if (step, os.environ["RANK_ID"], os.environ["LAUNCH_ATTEMPT"]) == (3, "1", "1"):
        while not os.path.exists(os.environ["SAVED"]):  # it is written beside the next steps
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    report(step, **metrics)
job.report = report_or_die
"""


@pytest.mark.parametrize("recipe", ["resnet50", "midas", "centerface", "pix2pix"])
@pytest.mark.slow
def test_a_killed_recipe_ends_with_the_same_bytes(project, monkeypatch, recipe):
    monkeypatch.syspath_prepend(ROOT / "tests" / "recipes")
    params = importlib.import_module(f"tiny_{recipe}").tiny_params(project.folder / "data")
    params = json.loads(json.dumps(params, default=str)) | {"steps": 6, "checkpoint_every": 2}
    params["mode"] = "pynative"  # compiling six times is slow, and tests/chaos kills compiled ranks
    spec = project.spec(recipe=recipe, params=params, retry={"max": 1})
    project.write("killer.py", KILLER.format(recipe=recipe))
    calm = project.start(spec, "--run-dir", "calm")
    saved = project.folder / "struck" / "checkpoints" / "2"
    settings = ("--set", "recipe=killer:Recipe", "--set", f"env.SAVED={saved}")
    struck = project.start(spec, "--run-dir", "struck", *settings)
    project.finish(calm)
    assert "attempt 2: starting rank 0-1 from the checkpoint of step 2" in project.finish(struck)

    assert [project.status(run)["replicas"] for run in ("calm", "struck")] == ["identical"] * 2
    expected, found = (contents(project.folder / run / "checkpoints" / "6") for run in ("calm", "struck"))
    found = {name: data.replace(b"killer:Recipe", recipe.encode()) for name, data in found.items()}
    assert [name for name in expected if found[name] != expected[name]] == ["manifest.json"]


def test_a_users_recipe_gets_inputs_exact_validation_and_images(project):
    numbers = [3, 1, 4, 1, 5, 9, 2]
    project.write("data/numbers.txt", " ".join(map(str, numbers)))
    params = {"numbers": "${inputs.data}/numbers.txt", "steps": 2, "batch_size": 3, "sample_images": 2}
    fields = {"recipe": "counting_recipe:Counting", "params": params, "inputs": {"data": "data"}}
    done = project.launch(project.spec("counting_recipe.py", **fields), "--run-dir", "run")

    status = project.status("run")
    assert "all take rank 0's" in done.stderr
    assert status["replicas"] == "identical"
    assert {name: value for name, value in status["metrics"].items() if name.startswith("val/")} == {
        "val/all/count": 7,
        "val/all/in_order": sum(place * number for place, number in enumerate(numbers)),
        "val/all/doubled": 2 * sum(numbers),
        "val/one/count": 1,
        "val/one/in_order": 0,
        "val/one/doubled": 6,
    }
    events = map(json.loads, (project.folder / "run/events.jsonl").read_text().splitlines())
    images = {
        event["name"]: project.folder / "run" / event["file"] for event in events if event["kind"] == "image"
    }
    shades = {name: Image.open(file).getpixel((2, 1)) for name, file in images.items()}
    assert shades == {"all/0": 3, "all/1": 1, "one/0": 3}
