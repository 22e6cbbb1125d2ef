"""Many ranks' files on their way into the run folder, from a node's real code without Ray in between."""

import asyncio
import os
import resource

import pytest

from ranklaunch.agent.host.host import serve_files
from ranklaunch.control.events import Commit
from ranklaunch.driver import transfer
from ranklaunch.driver.collector import Collector
from ranklaunch.driver.outputs import Outputs
from ranklaunch.driver.recorder import Recorder
from ranklaunch.errors import LaunchError
from ranklaunch.files import describe
from ranklaunch.spec.loading import load_spec
from ranklaunch.store.writer import RunWriter
from ranklaunch.wire.events import CheckpointStaged
from ranklaunch.wire.requests import Listing


class Node:
    host = "node-a"

    async def ask(self, request):
        return serve_files(request)


def offered(path, data):
    path.write_bytes(data)
    return describe(path, "model.ckpt")


@pytest.fixture
def collecting(tmp_path):
    (tmp_path / "job.yaml").write_text("{run: x, checkpoints: {ranks: all}}")
    spec, writer = load_spec(tmp_path / "job.yaml", []), RunWriter.create("job", "", [], tmp_path / "run")
    yield Collector(spec, 1, Recorder(spec, writer, pytest.fail)), writer.run
    writer.close()


def test_more_ranks_than_descriptors_hand_in_their_outputs_at_once(tmp_path, collecting):
    (collector, run), entries = collecting, [offered(tmp_path / "file", b"result")]
    outputs = Outputs(1, None, collector._recorder, pytest.fail)

    async def collect():
        await asyncio.gather(*(outputs.fetch(Node(), rank, 1, Listing(entries, [])) for rank in range(300)))

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        asyncio.run(collect())
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert {(run.outputs(rank) / "model.ckpt").read_bytes() for rank in range(300)} == {b"result"}


def test_a_step_that_all_ranks_save_again_is_not_committed_once_for_each(tmp_path, collecting):
    collector, run = collecting

    async def save(rank, data):
        await collector.receive(Node(), CheckpointStaged(1, rank, 5, "", [offered(tmp_path / "file", data)]))

    async def save_twice():
        for rank in range(12):
            await save(rank, b"old")
        await collector.commit(Commit(5))
        commits = []
        for rank in range(12):
            await save(rank, b"new %d" % rank)
            commits.append(collector.commit(Commit(5)))
        await asyncio.gather(*commits)

    asyncio.run(save_twice())
    stored = run.checkpoints.examine(5).path
    assert all((stored / f"rank_{n}/model.ckpt").read_bytes() == b"new %d" % n for n in range(12))
    assert [event["kind"] for event in run.events()].count("checkpoint") == 2
    assert len(list(stored.parent.glob(".incoming-*"))) == 12


@pytest.mark.parametrize("size", [0, 1000, 9500])
def test_a_file_arrives_whole_whatever_its_number_of_chunks(tmp_path, monkeypatch, size):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1000)
    data = os.urandom(size)
    asyncio.run(transfer.fetch(Node(), offered(tmp_path / "file", data), tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == data


def test_a_file_that_changed_after_its_hash_is_refused(tmp_path):
    entry = offered(tmp_path / "file", b"one")
    (tmp_path / "file").write_bytes(b"two")
    with pytest.raises(LaunchError, match="changed after it was handed over"):
        asyncio.run(transfer.fetch(Node(), entry, tmp_path / "copy"))
