"""What is made from the model: the schema for editors, and the manual's table of fields."""

import json

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from ranklaunch import examples
from ranklaunch.cli.main import launch
from ranklaunch.errors import InputError
from ranklaunch.spec.loading import load_spec
from ranklaunch.spec.model import JobSpec, fields_of


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(CliRunner().invoke(launch, ["schema"]).stdout)
    checker = jsonschema.validators.validator_for(schema, default=None)
    checker.check_schema(schema)
    return checker(schema)


@pytest.mark.parametrize("name", examples.spec_files())
def test_an_editor_accepts_each_bundled_job(editor, name):
    editor.validate(yaml.safe_load(examples.spec_files()[name].read_text()))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("name: 2024\nenv: {A: 1, B: true, C: }\nretry:\nsetup:", True),
        ("timeouts: {stop: 30, step: auto, start: 1h30m}\nretry: {backoff: 0.5, max: }", True),
        ("outputs: a.png\nmetrics: {patterns: '(?P<a>.)'}\nslurm: {time: 30, options: [--qos=high]}", True),
        ("check_replicas: 'off'\ncheckpoints: {best: {metric: loss}}", True),
        ("resorces: {}", False),
        ("resources: {node: 1}", False),
        ("resources: {nodes: 0}", False),
        ("resources: {device: tpu}", False),
        ("checkpoints: {best: {mode: min}}", False),
        ("env: {A: [1]}", False),
        ("recipe: digits\nparams: {lr: 0.1, width: 8}", True),
        ("recipe: digits\nparams: {rl: 0.1}", False),
    ],
)
def test_an_editor_and_the_launcher_agree(editor, tmp_path, text, is_valid):
    text += "" if "recipe" in text else "\nrun: x"
    assert editor.is_valid(yaml.safe_load(text)) == is_valid
    if is_valid:
        load_spec(tmp_path / "job.yaml", text=text)
    else:
        with pytest.raises(InputError):
            load_spec(tmp_path / "job.yaml", text=text)


def test_every_field_says_what_it_means():
    assert [path for path, field in fields_of(JobSpec) if not field.description] == []
