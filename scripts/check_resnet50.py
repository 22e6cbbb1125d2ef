"""Checks that our ResNet-50, with a published model's weights, gives the logits of that model's own code."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ranklaunch_worker.recipes.files import read_image, shipped_with
from ranklaunch_worker.recipes.resnet50.imagenet import as_input
from ranklaunch_worker.recipes.resnet50.params import ResNet50Params
from ranklaunch_worker.train.data import Array

LIBRARIES = {"timm/resnet50.a1_in1k": "timm", "microsoft/resnet-50": "transformers"}
PHOTOS = ("chelsea.png", "coffee.png")
TOLERANCE = 1e-3
SCRIPTS = Path(__file__).resolve().parent
OWN_ENVIRONMENT = SCRIPTS.parent / ".venv" / "reference"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-resnet50", description=__doc__)
    parser.add_argument("--model", choices=LIBRARIES, help="only this one; without it, both")
    parser.add_argument(
        "--python",
        help="a Python that has torch and the model's library; without it, pip puts them in .venv/reference",
    )
    arguments = parser.parse_args()
    if arguments.python and not shutil.which(arguments.python):
        parser.error(f"--python: there is no program {arguments.python}")
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # as the launcher does for recipes
    models = [arguments.model] if arguments.model else list(LIBRARIES)
    verdicts = [agrees(model, arguments.python or python_with(LIBRARIES[model])) for model in models]
    return 0 if all(verdicts) else 1


def python_with(library: str) -> str:
    python = str(OWN_ENVIRONMENT / "bin" / "python")
    if not (OWN_ENVIRONMENT / "bin" / "pip").exists():
        run([sys.executable, "-m", "venv", str(OWN_ENVIRONMENT)], f"{OWN_ENVIRONMENT} could not be made")
    print(f"Making sure that {OWN_ENVIRONMENT} has torch and {library}; they take gigabytes.", flush=True)
    run([python, "-m", "pip", "install", "--quiet", "torch", library], f"pip could not install {library}")
    return python


def run(command: list[str], failure: str) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"{failure}: see above. --python names another Python that has the packages.")


def agrees(model: str, python: str) -> bool:
    images = inputs()
    with tempfile.TemporaryDirectory() as folder:
        given, answer = Path(folder, "images.npy"), Path(folder, "answer.npz")
        np.save(given, images)
        reference = [python, str(SCRIPTS / "check_resnet50_reference.py"), model, str(given), str(answer)]
        run(reference, f"{model} did not run in {LIBRARIES[model]}")
        with np.load(answer) as found:
            theirs, weights, versions = found["logits"], str(found["weights"]), str(found["versions"])
    ours = our_logits(weights, images)
    differences = np.abs(ours - theirs).max(axis=1)
    print(f"{model}, against {versions}")
    for name, difference, our, their in zip((*PHOTOS, "noise"), differences, ours, theirs, strict=True):
        print(
            f"  {name:12} largest difference {difference:.1e}; class {our.argmax()}, theirs {their.argmax()}"
        )
    is_close = bool((differences <= TOLERANCE).all())
    print(f"  {'agrees' if is_close else 'DOES NOT AGREE'} within {TOLERANCE:g}", flush=True)
    return is_close


def inputs() -> Array:
    photos = [read_image(shipped_with("skimage", f"data/{name}", "scikit-image")) for name in PHOTOS]
    noise = np.random.default_rng(0).standard_normal((3, 224, 224), dtype=np.float32)
    return np.stack([*(as_input(photo, 224, None) for photo in photos), noise])


def our_logits(weights: str, images: Array) -> Array:
    """Built, loaded and compiled by the same code as in a job."""
    import mindspore as ms

    from ranklaunch_worker.recipes.resnet50.recipe import ResNet50
    from ranklaunch_worker.train import collectives, preparation, runtime

    params = ResNet50Params(classes=1000, convention="torch", pretrained=weights)
    group = collectives.connect({})
    recipe = preparation.build(ResNet50, params, group)
    preparation.first_weights(recipe, params, group)
    recipe.net.set_train(False)
    labels = ms.Tensor(np.zeros(len(images), np.int32))
    return np.array(runtime.in_mode(recipe.predict, params, "predict")(labels, ms.Tensor(images)).asnumpy())


if __name__ == "__main__":
    sys.exit(main())
