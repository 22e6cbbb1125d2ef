"""Reading a spec: values, overrides, refusals, and the round trip that `resume` relies on."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ranklaunch.errors import InputError
from ranklaunch.spec import secrets
from ranklaunch.spec.loading import load_spec, spec_as_yaml
from ranklaunch.spec.model import Best, JobSpec

RUN = "run: python train.py\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(text, encoding="utf-8")
        return load_spec(tmp_path / "job.yaml", overrides)

    return load


def stored(spec):
    return spec_as_yaml(secrets.without_secrets(spec))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "1: expected fields"),
        ("- a\n", "1: expected fields"),
        ("name: x\n", "1: run: is missing"),
        (RUN + "recipe: digits\n", "1: run: give either"),
        (RUN + "env: {A: 1\nname: x\n", "3: not valid YAML .*starts on line 2"),
        (RUN + "env:\n\tA: 1\n", "3: .*no tabs"),
        (RUN + "outputs: [*.png]\n", r"2: .*Quote text that starts with \*"),
        (RUN + "name: a\x07\n", "2: .*control character 0x07"),
        ("```yaml\n" + RUN, "1: .*Markdown"),
        ("name:\u00a0x\n" + RUN, "1: .*no-break space"),
        (RUN + "name\uff1ax\ncwd: workdir\n", "2: .*full-width colon"),
        (RUN + "resources:\n\u00a0\u00a0nodes: 2\n", "3: .*no-break space"),
        (RUN + "resorces: {nodes: 1}\n", "2: resorces: unknown field. Did you mean resources"),
        (RUN + "resorces:\n", "2: resorces: unknown field"),
        (RUN + "resources: {ranks_per_node:8}\n", "2: .*space after the colon"),
        (RUN + "resources:\n  node: 1\n", r"3: resources.node: .*Did you mean nodes\?"),
        (RUN + "nodes: 2\n", "2: nodes: .*Did you mean resources.nodes"),
        (RUN + "retry:\n  <<:\n    maks: 1\n", "4: retry.maks: unknown"),
        (RUN + "env:\n  A: 1\n  A: 2\n", r"4: env.A: duplicate key \(first at .*:3\)"),
        (RUN + "resources: {nodes: two}\n", "2: resources.nodes: should be an integer, not 'two'"),
        (RUN + "resources: {nodes: true}\n", "2: resources.nodes: should be an integer"),
        (RUN + "resources: {nodes: '2'}\n", "2: .*Remove the quotes"),
        (RUN + "resources: {nodes: 0}\n", "2: resources.nodes: should be greater"),
        (RUN + "resources: {device: tpu}\n", "2: resources.device: .*'ascend', not 'tpu'"),
        (RUN + "resources: {devices: []}\n", "2: resources.devices: is empty"),
        (RUN + "resources:\n  devices:\n  - 0\n  - -1\n", r"5: resources.devices\[1\]"),
        (RUN + "resources: {devices: [1, 1]}\n", "2: .*card twice"),
        (RUN + "resources: {devices: [1], ranks_per_node: 2}\n", "2: .*1 cards for 2 ranks"),
        (RUN + "resources: {min_nodes: 2}\n", "2: resources.min_nodes: is more than"),
        (RUN + "resources: 8\n", "2: resources: expected fields"),
        (RUN + "ascend: {rank_table: gone.json}\n", "2: ascend.rank_table: .*does not exist"),
        (RUN + "workdir: gone\n", "2: workdir: .*not a folder"),
        (RUN + "timeouts: {stop: soon}\n", "2: timeouts.stop: expected a duration"),
        (RUN + "timeouts: {step: -1}\n", "2: timeouts.step: expected a duration"),
        (RUN + "timeouts: {step: .inf}\n", "2: timeouts.step: expected a duration"),
        (RUN + "timeouts: {start: 0s}\n", "2: timeouts.start: must be longer"),
        (RUN + "outputs: [../x]\n", r"2: outputs\[0\]: .*inside"),
        (RUN + "metrics: {patterns: ['a(']}\n", "2: .*not a regular expression"),
        (RUN + "metrics: {patterns: ['a{99999999999}']}\n", "2: .*not a regular expression"),
        (RUN + "metrics: {patterns: ['a(.)']}\n", "2: .*named group"),
        (RUN + "checkpoints: {best: {mode: min}}\n", "2: checkpoints.best.metric: is missing"),
        (RUN + "env: {RANK_ID: 0}\n", "2: env.RANK_ID: the launcher sets"),
        (RUN + "env: {LAUNCH_ATTEMPT: 2}\n", "2: env.LAUNCH_ATTEMPT: the launcher sets"),
        (RUN + "env: {PADDLE_TRAINER_ID: 2}\nframework: paddle\n", "2: .*the launcher sets"),
        (RUN + "env: {A:1}\n", "2: env.A:1: is not a variable's name"),
        (RUN + "env:\n  A: !abc\n", "3: env.A: .*Quote text"),
        (RUN + "env: {TOKEN: [abc]}\n", r"2: env.TOKEN: should be text. Put it in quotes.$"),
        (RUN + 'env: {A: "\\0"}\n', "2: env.A holds a NUL"),
        (RUN + "params: &a {b: *a}\n", "2: .*Check its aliases"),
        (RUN + "params: &a {<<: *a}\n", "2: .*Check its aliases"),
        ("run: x ${params.rl}\nparams: {lr: 1}\n", "1: run: .*Did you mean params.lr"),
        ("recipe: digit\n", "1: recipe: .*did you mean 'digits'"),
        ("recipe: digits\nparams:\n  lr: -1\n", "3: params.lr: must be"),
    ],
)
def test_a_refusal_names_file_line_and_field(load, text, expected):
    with pytest.raises(InputError, match=r"job\.yaml:" + expected):
        load(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(None, "cannot read job.yaml"), ("run: [", "job.yaml:1: not valid"), (RUN + "nmae: x", "mean name?")],
)
def test_the_command_exits_2_and_leaves_nothing(tmp_path, text, expected):
    if text:
        (tmp_path / "job.yaml").write_text(text)
    done = subprocess.run(
        [sys.executable, "-m", "ranklaunch", "job.yaml"],
        cwd=tmp_path,
        env=os.environ | {"LAUNCH_RUNS_DIR": str(tmp_path / "runs")},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_recipe_gets_numbers_and_a_script_gets_text(load):
    assert load("recipe: digits\nparams: {lr: 1e-4, steps: 1_000}").params == {"lr": 1e-4, "steps": 1000}
    spec = load(RUN + "params: {lr: 1e-4, id: 010, on: no, none: null, deep: {a: 1e-4, b: null, c: !!str 1}}")
    deep = {"a": 1e-4, "b": None, "c": "1"}
    assert spec.params == {"lr": "1e-4", "id": "010", "on": "no", "none": "null", "deep": deep}


@pytest.mark.parametrize("text", ["no", "010", "1e3", "1.10", "null", "~", "True", "12:30", "2024-01-02", ""])
def test_env_arrives_as_typed(load, text):
    assert load(f"{RUN}env:\n  A: {text}\n", f"env.B={text}").env == {"A": text, "B": text}


def test_an_empty_field_has_its_default(load):
    assert load(RUN + "name:\nenv:\nparams:\nresources:\n  device:\n") == load(RUN)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("45", 45), ("1e3", 1000), ("500ms", 0.5), ("1.5 m", 90), ("2H", 7200), ("1d", 86400), ("1h30m", 5400)],
)
def test_durations(load, text, seconds):
    assert load(f"{RUN}timeouts: {{step: {text}}}").timeouts.step == seconds


def test_paths_are_relative_to_the_spec(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/t.json").touch()
    text = RUN + "workdir: ..\npython: v/python\nascend: {hccn_conf: ~/h.conf, rank_table: t.json}"
    (tmp_path / "jobs/a.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/u")
    spec = load_spec(Path("jobs/a.yaml"))
    assert (spec.name, spec.workdir, spec.python) == ("a", str(tmp_path), f"{tmp_path}/jobs/v/python")
    assert (spec.ascend.hccn_conf, spec.ascend.rank_table) == ("/home/u/h.conf", f"{tmp_path}/jobs/t.json")
    assert load_spec(Path("jobs/a.yaml"), ["python=python3.9"]).python == "python3.9"


def test_anchors_and_merges(load):
    text = RUN + "env: &e {A: 010, B: 1}\nparams: {<<: [{A: 1e-4}, *e], B: 2}\n"
    assert load(text).params == {"A": "1e-4", "B": "2"}
    spec = load(RUN + "env: &e {A: 1}\nparams: *e\n", "env.A=2")
    assert (spec.env, spec.params) == ({"A": "2"}, {"A": "1"})
    spec = load("<<: {run: x, params: {a: 010}, retry: {max: 3}}", "retry.backoff=2s")
    assert (spec.retry.max, spec.retry.backoff, spec.params) == (3, 2, {"a": "010"})


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("resources.nodes=2", 2),
        ("resources.devices=[4, 5]", [4, 5]),
        ("resources.device='gpu'", "gpu"),
        ("retry.max=null", 0),
        ("retry.max=", 0),
        ("setup=null", None),
        ('name="null"', "null"),
        ("name=a: b # c=d", "a: b # c=d"),
        ("name=[x]", "[x]"),
        ("name=007", "007"),
        ("setup=[ -f x ]", "[ -f x ]"),
        ("run={ a; b; }", "{ a; b; }"),
        ('run="$A" "b"', '"$A" "b"'),
        ("run=[python, a.py, 010]", ["python", "a.py", "010"]),
        ("outputs=*.png", ["*.png"]),
        ("checkpoints.best={metric: loss, mode: min}", Best(metric="loss", mode="min")),
        ("check_replicas=off", False),
    ],
)
def test_set(load, override, expected):
    value = load(RUN + "setup: x\nretry: {max: 3}\n", override)
    for name in override.partition("=")[0].split("."):
        value = getattr(value, name)
    assert value == expected


@pytest.mark.parametrize(
    "text", ["", "null", "1e-4", "a: b", "a #b", "'q'", '"q"', "[1,2]", "{a}", "{a: !b}"]
)
def test_set_keeps_what_goes_to_a_script_as_typed(load, text):
    spec = load("recipe: digits", f"params.a={text}", f"env.A={text}", "recipe=null", "run=x")
    assert spec.params["a"] == spec.env["A"] == text


def test_the_last_set_wins(load):
    assert load("recipe: digits", "params.lr=1", "params.lr=1e-4").params == {"lr": 1e-4}


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("name", "expected FIELD=VALUE"),
        ("a..b=1", "expected FIELD=VALUE"),
        ("run.x=1", "run has no fields"),
        ("lr=1", "Did you mean params.lr"),
        ("retry.maxx=", "Did you mean max"),
        ("retry={max: 1, max: 2}", "duplicate key"),
        ("resources.devices=4,5", "square brackets"),
    ],
)
def test_a_bad_set_is_named(load, override, expected):
    with pytest.raises(InputError, match=f"^--set {re.escape(override.partition('=')[0])}: .*{expected}"):
        load(RUN + "params: {lr: 1}", override)


def test_a_second_set_on_a_section_with_a_duplicate_is_refused(load):
    with pytest.raises(InputError, match="duplicate key"):
        load(RUN, "retry={max: 1, max: 2}", "retry.backoff=1")


TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"])) | st.sampled_from(
    ["null", "010", "1e3", "no", " a ", "a: b", "#", "a\r\n", "x " * 600]
)
NESTED = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT


@settings(derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=HealthCheck)
@given(TEXT, st.dictionaries(st.sampled_from(["a", "no", "1"]), NESTED), st.floats(1e-9, 1e20))
def test_a_stored_spec_reads_back_the_same(load, text, nested, seconds):
    changes = {"params": {"a": text, "b": nested}, "env": {"A": text}, "run": ["x", text]}
    spec = JobSpec.model_validate(load(RUN).model_dump() | changes | {"timeouts": {"step": seconds}})
    assert load(stored(spec)) == spec


def test_set_on_top_of_a_stored_spec(load):
    text = "recipe: digits\nparams: {lr: 1e-5, steps: 5}\ncheckpoints: {best: {metric: loss}}\n"
    overrides = ("params.steps=9", "checkpoints.best.mode=min", "env.A=010")
    assert load(stored(load(text)), *overrides) == load(text, *overrides)


@pytest.mark.parametrize(
    "name",
    ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OBS_SK", "MYSQL_PWD", "SECRETKEY", "API_KEY2"],
)
def test_secret_names(name):
    assert secrets.looks_secret(name, "abc123")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "abc123"),
        ("MAX_TOKENS", "100000"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("TOKEN_FILE", "/etc/token"),
        ("SSH_AUTH_SOCK", "/run/agent"),
        ("PWD", "/home/u"),
        ("MONKEY", "abc123"),
        ("PROXY", "http://proxy.example:80/a@b"),
    ],
)
def test_what_is_no_secret(name, value):
    assert not secrets.looks_secret(name, value)


def test_secrets_are_hidden_and_restored(load):
    env = {"TOKEN": "mindspore", "A_SECRET": "secret", "SK": "zq", "DB": "pg://u:hunter2@db"}
    overrides = [f"env.{name}={value}" for name, value in env.items()] + ["env.B=x mindspore"]
    spec = load("run: echo secret mindspore <secret mine>", *overrides)
    again = load(stored(spec))
    assert again.env == {name: f"<secret {name}>" for name in env} | {"B": "x <secret TOKEN>"}
    assert again.run.startswith("echo <secret A_SECRET> <secret TOKEN> ")
    assert secrets.with_secrets_from(env, again).env == spec.env
    assert not re.search("mindspore|zq|hunter2", " ".join(secrets.overrides_without_secrets(overrides, spec)))


def test_resuming_needs_the_secret_again(load):
    spec = load("run: echo abc123 '<secret mine>'\nenv: {TOKEN: abc123}")
    text = stored(spec)
    assert "abc123" not in text
    assert secrets.with_secrets_from({"TOKEN": "abc123"}, load(text)) == spec
    assert secrets.with_secrets_from({}, load(text, "env.TOKEN=new")).run == "echo new '<secret mine>'"
    with pytest.raises(InputError, match="Export TOKEN"):
        secrets.with_secrets_from({}, load(text))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{run: python a.py | tee log, resume_args: --r}", "no program takes them"),
        ("{run: 'python a.py  # the base', resume_args: --r}", "no program takes them"),
        ("{run: 'for i in 1 2; do python a.py; done', resume_args: --r}", "no program takes them"),
        ("{run: [python, a.py], resume_args: --r 'x}", "cannot be split into words"),
        ("{run: a, resume_args: '${checkpoint.folder}'}", "is not defined"),
        ("{recipe: digits, resume_args: --r}", "a recipe resumes by itself"),
        ("{run: a, checkpoints: {watch: /data/iter_*}}", "add in_place: true"),
        ("{run: a, checkpoints: {in_place: true}}", "needs checkpoints.watch"),
        (
            "{run: a, cwd: per_rank, checkpoints: {watch: 'save-*', done: OK}}",
            "that the ranks write together",
        ),
        ("{run: a, framework: torch, env: {MASTER_PORT: '1'}}", "the launcher sets this"),
    ],
)
def test_a_setting_for_trainers_that_could_not_work_is_refused(load, text, words):
    with pytest.raises(InputError, match=words):
        load(text)


@pytest.mark.parametrize(
    "run", ["cd a && python b.py --sep '|' >log", "a | b\npython c.py \\\n --n $(nproc)", "a || b"]
)
def test_resume_args_may_follow_any_last_command_that_takes_arguments(load, run):
    assert load(json.dumps({"run": run, "resume_args": "--r"})).resume_args == "--r"
