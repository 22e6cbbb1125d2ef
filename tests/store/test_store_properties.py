"""The readers of a run folder, and of what a cluster or a user sends, on generated input."""

import contextlib
import json
import os
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ranklaunch.api.targets import named_target
from ranklaunch.errors import InputError, LaunchError
from ranklaunch.spec.model import JobSpec
from ranklaunch.store import logs
from ranklaunch.store.checkpoints import Checkpoint
from ranklaunch.store.durable import JsonLines, append
from ranklaunch.store.objects import s3_options
from ranklaunch.store.paths import inside
from ranklaunch.store.run import RunFolder
from ranklaunch.submit import frames, handles
from ranklaunch.submit.slurm_script import batch_script
from views.written_run import WrittenRun

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)
records = st.dictionaries(st.text(max_size=4), values, max_size=3)
DEEP = b"[" * 100_000


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=7).map("".join)


names = made_of("..", "../", "/", ".", "a", "model.ckpt", "\0", "\\", " ", "图")


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = WrittenRun(tmp_path_factory.mktemp("properties") / "run")
    made.checkpoint(1, {"model.ckpt": b"weights"})
    made.end()
    return made


@contextlib.contextmanager
def replaced(file, data):
    before = file.read_bytes()
    file.write_bytes(data)
    try:
        yield
    finally:
        file.write_bytes(before)


@seeded
@given(records, st.binary(), st.text(), st.text())
def test_a_frame_comes_back_from_among_any_other_output(fields, payload, before, after):
    assert frames.answer_in(before + frames.framed(fields, payload) + after) == (fields, payload)


@seeded
@given(records, st.integers(0, 150), st.integers(0, 150), st.text(max_size=3))
def test_an_altered_frame_is_the_same_answer_or_none(fields, start, length, insertion):
    text = frames.encode(fields, b"payload")
    assert frames.decode(text[:start] + insertion + text[start + length :]) in (None, (fields, b"payload"))


@seeded
@given(
    st.sampled_from(["http", "https", "k8s", "slurm", "s3", "file", "ftp", ""]),
    names | made_of("head", ":8265", "/", "/job-1", "/..", "@", "[", "\n", "%"),
)
def test_a_handle_is_refused_or_has_a_folder_of_its_own(scheme, rest):
    # Only the text is read: nothing here asks a cluster.
    with (
        new_folder() as folder,
        mock.patch.object(tempfile, "tempdir", str(folder)),
        contextlib.suppress(InputError),
    ):
        run = handles._by_handle(f"{scheme}://{rest}", None)
        assert run.path.parent == folder and run.handle == f"{scheme}://{rest}".rstrip("/")


@seeded
@given(names)
def test_a_name_is_refused_or_lies_below_its_folder(name):
    with contextlib.suppress(LaunchError):
        assert os.path.realpath(Path("/no/folder") / inside(name)).startswith("/no/folder/")


entries = st.fixed_dictionaries(
    {"name": st.just("model.ckpt") | names | values, "size": st.just(7) | values, "sha256": values}
)
manifests = st.fixed_dictionaries(
    {"parts": st.just(0) | values, "files": st.lists(entries, max_size=2) | values}
)


@seeded
@given((manifests | values).map(lambda manifest: json.dumps(manifest).encode()) | st.binary())
@example(DEEP)
def test_any_manifest_gives_a_reason_or_files_that_are_in_the_checkpoint(written, data):
    folder = written.path / "checkpoints/1"
    with replaced(folder / "manifest.json", data):
        found = written.run.checkpoints.examine(1, read_contents=False)
    if isinstance(found, Checkpoint):
        assert {folder / file.name for file in found.files} == {folder / "model.ckpt"}
    else:
        assert found


@seeded
@given(st.sampled_from(["run.json", "status.json"]), st.data())
def test_a_record_with_any_one_value_changed_is_read_or_refused(written, name, data):
    record = json.loads((written.path / name).read_text()) | (
        {"state": "running"} if "status" in name else {}
    )
    record[data.draw(st.sampled_from(sorted(record)))] = data.draw(values)
    with replaced(written.path / name, json.dumps(record).encode()), contextlib.suppress(LaunchError):
        assert written.run.status()["checkpoints"][0]["step"] == 1


@seeded
@given(values.map(lambda value: json.dumps(value).encode()) | st.binary())
@example(b'{"handle": 1}')
@example(DEEP)
def test_a_damaged_submission_file_leaves_a_plain_run(data):
    with new_folder() as folder:
        run = RunFolder(folder)
        run.submission_file.write_bytes(data)
        assert handles.with_handle(run) is run


@seeded
@given(st.lists(st.tuples(records, st.none() | st.integers(0, 40)), max_size=6), st.integers(1, 60))
def test_whole_json_lines_come_once_and_in_order_whatever_is_torn_between_them(lines, piece):
    text = "".join(
        (json.dumps(record) if torn_at is None else json.dumps(record)[:-1][:torn_at]) + "\n"
        for record, torn_at in lines
    ).encode()
    with new_folder() as folder:
        reader, read = JsonLines(folder / "lines", lambda record: True), []
        for start in range(0, len(text), piece):
            append(folder / "lines", text[start : start + piece])
            read += reader
    assert read == [record for record, torn_at in lines if torn_at is None]


@seeded
@given(st.binary())
@example(DEEP)
def test_no_garbage_hides_the_json_lines_around_it(garbage):
    with new_folder() as folder:
        append(folder / "lines", b'{"n": 1}\n' + garbage + b'\n{"n": 2}\n')
        assert list(JsonLines(folder / "lines", lambda record: "n" in record)) == [{"n": 1}, {"n": 2}]


@seeded
@given(st.lists(made_of("a", "\n", "\r", "图").map(str.encode), min_size=1), st.integers(0, 99), st.binary())
def test_a_log_is_read_byte_for_byte_however_its_index_is_cut_or_damaged(chunks, kept, garbage):
    source = logs.Source(1, 0, "stdout")
    with new_folder() as folder:
        for when, chunk in enumerate(chunks):
            logs.append_chunk(folder, source, when, chunk)
        index = folder / "attempt-1/rank-0.stdout.index"
        index.write_bytes(index.read_bytes()[:kept] + garbage)
        cursor = logs.LogCursor(folder, source)
        lines = [block.data for complete in (False, True) for block in cursor.blocks(complete)]
    assert all(line.endswith(b"\n") for line in lines)
    assert b"".join(lines + [block.data for block in cursor.last_line()]) == b"".join(chunks)


@seeded
@given(made_of("a", "b", "user@", ",", " ", "-"))
def test_hosts_are_refused_or_distinct_and_no_option_of_ssh(text):
    with contextlib.suppress(InputError):
        hosts = named_target(None, text, None).hosts
        assert len(set(hosts)) == text.count(",") + 1 and all(host[0] not in "- " for host in hosts)


@seeded
@given(made_of("https://", "obs.example", ":", "9000", "[", "]", "::1", "/"))
def test_an_endpoint_is_refused_or_becomes_a_url(endpoint):
    with contextlib.suppress(InputError):
        url = s3_options("obs", {"OBS_ENDPOINT": endpoint})["endpoint_url"]
        assert "://" in url and url.endswith(endpoint)


@seeded
@given(made_of("a", " ", '"', "'", "\\", "#", "=", "图").map(lambda text: f"--comment=x{text}x"))
def test_an_option_for_slurm_stays_one_word(option):
    spec = JobSpec.model_validate({"run": "x", "slurm": {"options": [option]}})
    script = batch_script(spec, 1, "job-1", Path("/run"), Path("/run/log"), "python")
    assert ["#SBATCH", option] in map(shlex.split, script.splitlines())
