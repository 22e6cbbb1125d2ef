"""Watched files that nothing newer replaces, through the driver's real commits and pruning."""

import asyncio
import os

import pytest

from ranklaunch import files
from ranklaunch.agent.host.host import serve_files
from ranklaunch.control.events import Commit
from ranklaunch.driver.collector import Collector
from ranklaunch.driver.recorder import Recorder
from ranklaunch.spec.model import JobSpec
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire.events import CheckpointStaged


class Node:
    host = "node-a"

    async def ask(self, request):
        return serve_files(request)


@pytest.fixture
def save(tmp_path):
    spec = JobSpec.model_validate(
        {"run": "x", "workdir": str(tmp_path), "checkpoints": {"watch": "**", "keep": 1}}
    )
    writer = RunWriter.create("job", "", [], tmp_path / "run")
    collector, root = Collector(spec, 1, Recorder(spec, writer, pytest.fail)), writer.run.checkpoints.root
    loop = asyncio.new_event_loop()

    def save(step, *names, folder="ckpt", set_aside=False):
        """Returns what is kept afterwards: each file with the step at which it was written."""
        (tmp_path / "file").write_text(str(step))
        entries = [files.describe(tmp_path / "file", name) for name in names]
        loop.run_until_complete(collector.receive(Node(), CheckpointStaged(1, 0, step, "", entries, folder)))
        loop.run_until_complete(collector.commit(Commit(step, set_aside)))
        assert len(writer.run.checkpoints.steps()) == 1 and not any(n[0] == "." for n in os.listdir(root))
        return {
            str(path.relative_to(root / "kept")): int(path.read_text())
            for path in root.glob("kept/**/*.ckpt")
        }

    yield save
    loop.close()
    writer.close()


def test_a_file_under_a_fixed_name_stays_in_its_newest_version(save):
    assert save(10, "resnet50-1_10.ckpt", "resnet50_best.ckpt") == {}
    for step in (20, 30):
        assert save(step, f"resnet50-{step // 10}_10.ckpt") == {"ckpt/resnet50_best.ckpt": 10}
    assert save(40, "resnet50-4_10.ckpt", "resnet50_best.ckpt") == {}
    assert save(50, "resnet50-5_10.ckpt") == {"ckpt/resnet50_best.ckpt": 40}


def test_of_names_that_differ_in_a_score_or_a_hash_only_the_newest_stays(save):
    save(1, "best_0.5.ckpt", "run_1f3a9c0e.ckpt", "stop_1.ckpt", "best_top1.ckpt")
    save(2, "best_0.75.ckpt", "run_bb07d2ee.ckpt", "stop_2.ckpt", "best_top5.ckpt")
    assert save(3, "run_a0b1c2d3.ckpt", "stop_3.ckpt") == {
        "ckpt/best_0.75.ckpt": 2,
        "ckpt/best_top1.ckpt": 1,
        "ckpt/best_top5.ckpt": 2,
    }


def test_the_folder_is_part_of_the_name(save):
    save(1, "model.ckpt", folder="out/best")
    save(2, "model.ckpt", folder="out/step-2")
    assert save(3, "model.ckpt", folder="out/step-3") == {"out/best/model.ckpt": 1}


def test_being_set_aside_or_saved_over_loses_none_either(save):
    save(50, "ema.ckpt")
    save(50, "net-50.ckpt")
    save(7, "best.ckpt", set_aside=True)
    assert save(8, "net-8.ckpt", set_aside=True) == {"ckpt/ema.ckpt": 50, "ckpt/best.ckpt": 7}
