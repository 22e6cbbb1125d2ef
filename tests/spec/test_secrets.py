"""Secrets outside `env`: in params, in scripts and in private files."""

import io
import json
import tarfile
import zipfile

import pytest
import yaml

from ranklaunch.api import clusters, jobs
from ranklaunch.cluster.interface import Target
from ranklaunch.errors import InputError
from ranklaunch.spec import secrets
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.model import JobSpec
from ranklaunch.submit import package
from ranklaunch.submit.order import Order

SPEC = {
    "run": "HUB_TOKEN=hub-771 python train.py ${params.tracker.api_key} --wandb-key 'wb 4242'",
    "params": {"tracker.api_key": "trk-9f8e7d", "password": "abc"},
    "setup": 'export HF_TOKEN="hf_abcdef123"\ngit clone https://me:cl0ne-pw@git.example/x',
}
VALUES = ["hub-771", "wb 4242", "trk-9f8e7d", "hf_abcdef123", "cl0ne-pw", "dot-env-99"]


@pytest.fixture
def spec_file(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "runs"))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/.env").write_text("\ufeffexport DB_PASSWORD = 'dot-env-99'\r\n")
    (tmp_path / "code/tracker.yaml").write_text("key: trk-9f8e7d\n")
    (tmp_path / "code/.env.example").write_text("DB_PASSWORD=\n")
    (tmp_path / "code/job.yaml").write_text(yaml.safe_dump(SPEC | {"storage": str(tmp_path / "store")}))
    return tmp_path / "code/job.yaml"


def leaks(folder):
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return [value for value in (*VALUES, "password: abc") if value.encode() in stored]


def ready(spec_file, *overrides):
    job = jobs.new_job(load_spec(spec_file, overrides), None, overrides, None, spec_file)
    job.writer.close()
    return job


def test_none_reaches_the_run_folder_and_a_resume_at_home_still_has_them_all(spec_file):
    job = ready(spec_file)
    assert leaks(job.writer.run.path) == []
    assert "the mirror will not hold .env, tracker.yaml, where secrets are kept" in job.warnings
    with tarfile.open(job.writer.run.packed_workdir) as archive:
        assert archive.getnames() == [".env.example", "job.yaml"]
    assert jobs.spec_to_resume(job.writer.run, []) == job.spec


def test_one_that_came_by_set_is_asked_for_and_not_taken_from_the_file(spec_file, monkeypatch):
    job = ready(spec_file, "params.password=other")
    assert "other" not in job.writer.run.record_file.read_text()
    with pytest.raises(InputError, match="Export PARAMS_PASSWORD"):
        jobs.spec_to_resume(job.writer.run, [])
    assert jobs.spec_to_resume(job.writer.run, ["params.password=new"]).params["password"] == "new"
    monkeypatch.setenv("PARAMS_PASSWORD", "other")
    assert jobs.spec_to_resume(job.writer.run, []) == job.spec


def test_a_submitted_job_gets_them_all_and_its_mirror_none(spec_file, tmp_path, monkeypatch):
    order = Order.of(load_spec(spec_file), [])
    archive = package.package(order, package.packed_workdir(order, 1 << 20))
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "head")
    for name, value in order.secrets.items():
        monkeypatch.setenv(name, value)
    job = clusters.delivered_job(tmp_path / "head", Target(), print)
    job.writer.close()
    assert (job.spec.run, job.spec.setup, job.spec.params) == (SPEC["run"], SPEC["setup"], SPEC["params"])
    assert leaks(job.writer.run.workdir_copy) == ["trk-9f8e7d", "dot-env-99"]
    assert not any(value.encode() in job.writer.run.packed_workdir.read_bytes() for value in VALUES)


def test_settings_that_only_sound_secret_stay():
    spec = JobSpec(
        run="python a.py --max_token 100000 --pad-token special --token_file t --token --next TOKEN=$MINE",
        setup="export SORT_KEY=length AUTH_MODE=strict HF_TOKEN=$(cat ~/.token) CREDENTIALS=/etc/keys/a.json",
        params={"label_key": "caption", "eos_token": "</s>", "first_pass": "greedy", "token": "none"}
        | {
            "model_key": "llama2_7b_finetune",
            "object_key": "sets/imagenet2012/train",
            "class_token": "person",
        }
        | {"credentials": "creds.json"},
    )
    assert secrets.secrets_of(spec) == {}


@pytest.mark.parametrize(
    "line",
    [
        "export HF_TOKEN=${HF_TOKEN:-VALUE}",
        "git clone https://VALUE@git.example/x",
        "wandb login VALUE",
        'curl -H "Authorization: Bearer VALUE" x',
        "tool login --token  VALUE",
        "export DB_PASS=VALUE",
    ],
)
def test_the_ways_in_which_setup_spells_one_out(line):
    value = "k3y0123456789abcdefghij"
    spec = JobSpec(setup=line.replace("VALUE", value))
    stored = JobSpec.model_validate(secrets.without_secrets(spec))
    assert list(secrets.secrets_of(spec).values()) == [value] and value not in stored.setup
    assert secrets.with_secrets_from(secrets.secrets_of(spec), stored) == spec


def test_a_secret_of_several_lines_is_masked_however_it_is_printed():
    key = '-----BEGIN KEY-----\nMIIEvQ+IBADAN/Bgkq\nhkiG9w0"BAQ密EFAASC\n-----END KEY-----'
    hide = secrets.Secrets.of(JobSpec(env={"PRIVATE_KEY": key})).hide
    for printed in (
        json.dumps({"k": key}),
        json.dumps(key, ensure_ascii=False),
        repr([key]),
        key.replace("\n", "\r\n  "),
    ):
        assert "MIIE" not in hide(printed) and "hkiG" not in hide(printed)


def test_a_nodes_own_secrets_are_masked_unless_they_are_common_words():
    known = secrets.Secrets({})
    known.add_from({"HF_TOKEN": "hf_from_a_file", "DB_PASSWORD": "mindspore", "CACHE_KEY": "resnet50"})
    assert known.hide("hf_from_a_file mindspore resnet50") == "<secret HF_TOKEN> mindspore resnet50"
