"""For each parser of ours: what is valid reads back, and anything else is a result or our own error."""

import contextlib
import ipaddress
import json
import math
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cards.stand_in_machine import npu_info
from fuzzing import SEEDED, damaged, soup
from ranklaunch.agent.host.cards import gpu, npu_smi
from ranklaunch.agent.host.cards.addresses import parse_hccn_conf, parse_tool_address
from ranklaunch.agent.output.metric_lines import MetricLines
from ranklaunch.agent.output.step_counter import StepCounter
from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import Device, Server, make_table, parse_table
from ranklaunch.spec.command import build_command, placeholders
from ranklaunch.spec.document import Document
from ranklaunch.spec.loading import load_spec, spec_as_yaml
from ranklaunch.spec.model import JobSpec, Timeouts, fields_of
from ranklaunch.spec.values import SECONDS_IN

YAML = [
    *"{}[]:,-#&*!|>'\"%@`?\\~",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "---",
    "null",
    "\\U9",
    "\udc80",
    "%00",
]
TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=8)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats(allow_nan=False) | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab1 -", min_size=1), inner, max_size=3)
    ),
    max_leaves=5,
)
SPEC = (
    'name: "a"\nrun: [x, "${params.a}"]\nparams: &a\n  a: 1\nenv: {<<: *a}\nresources:\n  devices:\n  - 0\n'
    "timeouts: {stop: 1m}\nmetrics: {patterns: '(?P<a>.)'}\nslurm: {time: 1h}\ninputs: {a: 's3://b'}\n"
)


def check_spec(text, overrides=()):
    """One that is accepted can be stored, and is then the same."""
    try:
        spec = load_spec(Path("job.yaml"), overrides, text)
    except InputError as error:
        assert str(error).startswith(("job.yaml:", "--set "))
        return
    stored = spec_as_yaml(spec.model_dump(exclude_none=True)).encode().decode()
    assert repr(load_spec(Path("job.yaml"), (), stored)) == repr(spec)


@SEEDED
@given(DATA)
def test_a_document_reads_back(value):
    data = {"params": {"a": value}}
    assert Document(spec_as_yaml(data), "job.yaml").data == data


@SEEDED
@given(damaged(SPEC, YAML) | soup(YAML))
def test_any_spec_text(text):
    check_spec(text)


@SEEDED
@given(DATA)
def test_a_set_value_reads_back(value):
    typed = yaml.dump([value], default_flow_style=True, default_style='"' if isinstance(value, str) else None)
    in_file = Document(f"params:\n  a: {typed.strip().replace(chr(10), chr(10) + '    ')}", "job.yaml").data
    assert Document("params: {}", "job.yaml", [f"params.a={typed.strip()}"]).data == in_file


@SEEDED
@given(TEXT)
def test_a_set_value_for_a_script_stays_as_typed(text):
    data = Document("run: x", "job.yaml", [f"env.A={text}", f"params.a={text}"]).data
    assert data["env"]["A"] == data["params"]["a"] == text


FIELDS = [".".join(path) for path, _ in fields_of(JobSpec)] + ["env.A", "params.a.b", "<<", "params.<<", ""]


@SEEDED
@given(
    st.lists(st.tuples(st.sampled_from(FIELDS), soup(YAML) | DATA.map(json.dumps)), min_size=1, max_size=2)
)
def test_any_set(pairs):
    check_spec(SPEC, [f"{field}={value}" for field, value in pairs])


@SEEDED
@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.sampled_from(list(SECONDS_IN))), min_size=1, max_size=4),
    st.sampled_from(["", " "]),
    st.sampled_from([str.lower, str.upper]),
)
def test_a_duration_is_the_sum_of_its_parts(parts, gap, case):
    text = case(gap.join(f"{tenths / 10}{gap}{unit}" for tenths, unit in parts))
    assert Timeouts(stop=text).stop == pytest.approx(sum(n / 10 * SECONDS_IN[unit] for n, unit in parts))


@SEEDED
@given(soup([*SECONDS_IN, "1", ".", "inf", "e", "_"]))
def test_any_duration(text):
    with contextlib.suppress(InputError):
        assert 0 < load_spec(Path("job.yaml"), [f"timeouts.stop={text}"], "run: x").timeouts.stop < math.inf


SHELL = [*"'\"`\\(){}#;<$", "$(", "${", "$'", "<<E\n", "<<-'E'\n", "\nE\n", "${params.a}", "${params."]


@SEEDED
@given(soup(SHELL))
def test_no_command_holds_an_awkward_value_as_code(run):
    """That real bash then gets the value unchanged is in test_spec_command.py."""
    names = placeholders(run)
    command = build_command(run, dict.fromkeys(names, "; danger"))
    assert "danger" not in command.argv[2] and list(command.variables.values()) == ["; danger"] * len(names)
    assert names or command.argv[2] == run


TABLE = make_table(
    [Server(name, (Device(0, at, f"10.0.0.{at + 1}"),)) for at, name in enumerate("ab")]
).text()


@SEEDED
@given(damaged(TABLE, [*'{}[]:,"\\#', "//", "/*", "NaN", "null", "\\ud800"]))
def test_any_table_text(text):
    """Valid tables, and damage to their values, are in test_ranktable_forms.py."""
    try:
        table = parse_table(text, "t.json")
    except InputError as error:
        assert str(error).encode().startswith(b"t.json: ")
        return
    assert parse_table(table.for_ranks(), "again").servers == table.servers


@SEEDED
@given(
    st.dictionaries(st.integers(0, 63), st.ip_addresses().filter(lambda address: int(address)).map(str)),
    st.sampled_from(["address_{}={}", " ADDRESS_{} = '{}' # card", "netmask_{0}=255.0.0.0\naddress_{0}={1}"]),
)
def test_hccn_conf_reads_back(addresses, form):
    assert parse_hccn_conf("\n".join(form.format(*entry) for entry in addresses.items()), "h") == addresses


@SEEDED
@given(damaged("address_0=10.0.0.1\nnetmask_1=255.0.0.0\nipaddr:fd00::1\n", [*"=:#;'.%", "address_0="]))
def test_any_hccn_text(text):
    if address := parse_tool_address(text):
        assert str(ipaddress.ip_address(address)) == address
    try:
        assert all(card >= 0 and " " not in address for card, address in parse_hccn_conf(text, "h").items())
    except InputError as error:
        assert str(error).startswith("h:")


@SEEDED
@given(
    st.dictionaries(
        st.tuples(st.integers(0, 15), st.integers(0, 1)),
        st.tuples(
            st.sampled_from(["910B3", "Ascend910"]), st.sampled_from(["OK", "Alarm"]), st.integers(0, 31)
        ),
    )
)
def test_npu_smi_reads_back(chips):
    rows = [(npu, name, health, f"{chip} {at}", "NA") for (npu, chip), (name, health, at) in chips.items()]
    found = npu_smi.parse_info(npu_info(rows, column="Phy-ID"))
    assert {(chip.npu, chip.number): (chip.name, chip.health, chip.physical) for chip in found} == chips
    mapping = "".join(f"\t{npu}   {chip}   {at}   {name}\n" for (npu, chip), (name, _, at) in chips.items())
    found = npu_smi.parse_mapping(f"\tNPU ID   Chip ID   Chip Logic ID   Chip Name\n{mapping}")
    assert [(chip.npu, chip.number, chip.logical) for chip in found] == [
        (*key, chips[key][2]) for key in chips
    ]


NPUS = npu_info([(0, "910B3", "OK", "0 0", "NA")], [(0, 0, 7, "train")], "Phy-ID")


@SEEDED
@given(damaged(NPUS + "NPU ID  Chip ID\n0  0\nSDID : 1\n", ["|", "/", "| 0 | a | b |\n", "  "]))
def test_any_output_of_a_vendors_tool(text):
    assert all(
        chip.npu >= 0 <= chip.number for chip in npu_smi.parse_info(text) + npu_smi.parse_mapping(text)
    )
    assert all(value is None or value.isdecimal() for value in npu_smi.parse_super_pod(text))
    assert all(len(row) == 3 for row in gpu.parse_rows(text, 3))


@SEEDED
@given(
    st.integers(0, 10**9),
    st.floats(allow_nan=False),
    st.sampled_from(["epoch: 1 step: {}, loss is {}", "step {} loss={}", "iter:[{}] loss:[{}] eta: 1:00"]),
)
def test_a_printed_loss_reads_back(step, loss, form):
    assert list(MetricLines([], True, StepCounter()).read(form.format(step, loss))) == [
        (step, {"loss": loss})
    ]


WORDS = ["epoch: ", "step: ", "global_step ", " loss: ", "val ", "/", "1", "9" * 15, "\x1b[", "\r", "time: "]


@SEEDED
@given(st.lists(soup(WORDS) | damaged("epoch: 2 step: 3/9, loss is 1.5\n", WORDS), max_size=5))
def test_any_output_of_a_script(pieces):
    lines = MetricLines([], True, StepCounter())
    for step, values in (point for piece in pieces for point in lines.read(piece)):
        assert step >= 0 and all(isinstance(value, float) for value in values.values())
