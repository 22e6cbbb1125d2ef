"""The real trainer on one rank, in the test's own process."""

import contextlib
import json
import os

import pytest

import ranklaunch_worker as job
from harness import ROOT
from ranklaunch.spec.loading import load_spec
from ranklaunch_worker import checkpoints, session
from ranklaunch_worker.train.data import stack
from ranklaunch_worker.train.main import main


@pytest.fixture(autouse=True, scope="module")
def own_environment(tmp_path_factory):
    """Importing MindSpore sets variables, which the processes of later tests must not inherit."""
    before = dict(os.environ)
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # as the launcher does for recipes
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))  # where MindSpore leaves its dumps
        import mindspore

        mindspore.set_device("CPU")  # the trainer does too, which is refused if a kernel has run before
        yield
    os.environ.clear()
    os.environ.update(before)


class Run:
    """Records what the trainer tells the launcher."""

    def __init__(self, folder, resume=None, stop_at=None, recipe="digits"):
        self.folder, self.resume, self.stop_at, self.recipe = folder, resume, stop_at, recipe
        self.events, self.notes, self.metrics, self.images, self.digest = [], [], {}, {}, None

    def train(self, **params):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job, "report", self.report)
            patch.setattr(
                job, "report_image", lambda step, name, image: self.images.update({(name, step): image})
            )
            patch.setattr(checkpoints, "staged", self.checkpoint)
            patch.setattr(job, "latest_checkpoint", lambda: self.resume)
            patch.setattr(job, "should_stop", self.should_stop)
            patch.setattr(session, "note", self.notes.append)
            patch.setattr(session, "weights_digest", lambda digest, step: setattr(self, "digest", digest))
            main([self.recipe, json.dumps(params, default=str)])
        return self

    def should_stop(self):
        return self.stop_at in self.steps("loss")

    def report(self, step, **values):
        for name, value in values.items():
            self.events.append((name, step))
            self.metrics[name, step] = value

    @contextlib.contextmanager
    def checkpoint(self, step):
        self.path(step).mkdir(parents=True)
        yield self.path(step)
        self.events.append(("checkpoint", step))

    def path(self, step):
        return self.folder / str(step)

    def steps(self, name):
        return [step for event, step in self.events if event == name]


def job_params(name, **overrides):
    return load_spec(ROOT / "jobs" / f"{name}.yaml").params | overrides


def batch_of(loader, step):
    return stack([loader.sample(step, index) for index in loader.indices(step)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def model_in(folder):
    import mindspore

    return {name: p.asnumpy() for name, p in mindspore.load_checkpoint(str(folder / "model.ckpt")).items()}
