"""The limits on files in docs/reference/limits.md: what users bring passes, and more is refused by name."""

import json
import subprocess
from pathlib import Path

import pytest

from ranklaunch.agent.host.cards import read_hccn_conf
from ranklaunch.driver.tables import read_table
from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import Device, Server, make_table, parse, parse_table
from ranklaunch.spec import document
from ranklaunch.spec.limits import MAX_ARGUMENT_BYTES, MAX_DEPTH, MAX_PATTERNS
from ranklaunch.spec.loading import load_spec

RUN = "run: x\n"


def load(text, *overrides):
    return load_spec(Path("job.yaml"), overrides, text)


@pytest.mark.parametrize(("read", "limit"), [(load_spec, 4), (read_table, 64), (read_hccn_conf, 64)])
def test_a_huge_file_given_by_mistake_is_not_read(tmp_path, read, limit):
    with open(tmp_path / "data.tar", "wb") as file:
        file.truncate(1 << 40)  # sparse
    with pytest.raises(InputError, match=f"data.tar is larger than {limit} MiB"):
        read(tmp_path / "data.tar")


def test_a_thousand_class_names_and_shared_sections_pass():
    names = json.dumps([f"class {index}" for index in range(1000)])
    uses = "".join(f"  use{index}: {{<<: *common}}\n" for index in range(20))
    assert (
        len(load(f"{RUN}params:\n  common: &common {{names: {names}}}\n{uses}").params["use19"]["names"])
        == 1000
    )


def test_parsing_stops_at_the_last_value_allowed(monkeypatch):
    monkeypatch.setattr(document, "MAX_VALUES", 100)
    assert len(load(RUN + "env:\n" + "".join(f"  A{index}: 1\n" for index in range(97))).env) == 97
    with pytest.raises(InputError, match=r"job\.yaml:100: the spec has more than [\d,]+ values"):
        load(RUN + "env:\n" + "".join(f"  A{index}: 1\n" for index in range(200)) + "]never reached")


@pytest.mark.parametrize("form", ["[{0}, {0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}, {0}]}}"])
def test_aliases_count_as_what_they_stand_for(form):
    levels = "".join(f"  a{level + 1}: &a{level + 1} {form.format(f'*a{level}')}\n" for level in range(20))
    with pytest.raises(InputError, match=r"more than 100,000 values. Check its aliases"):
        load(f"{RUN}params:\n  a0: &a0 {{b: 1}}\n{levels}")


def test_long_text_counts_at_each_alias():
    with pytest.raises(InputError, match="more than 1,000,000 characters"):
        load(f"{RUN}params: {{a: &a {'x' * 10_000}, b: [{'*a, ' * 100}]}}")


def test_nesting():
    def nested(levels):
        return "[" * levels + "1" + "]" * levels

    assert json.dumps(load(f"{RUN}params: {{a: {nested(MAX_DEPTH - 2)}}}").params["a"]) == nested(
        MAX_DEPTH - 2
    )
    for levels in (MAX_DEPTH - 1, 5000):
        with pytest.raises(InputError, match=r"job\.yaml:2: .*more than 32 levels"):
            load(f"{RUN}params: {{a: {nested(levels)}}}")
    for override in (f"params.a={nested(5000)}", "params" + ".a" * 5000 + "=1"):
        with pytest.raises(InputError, match=r"^--set params\.a.*more than 32 levels"):
            load(RUN, override)


@pytest.mark.parametrize("field", ["run", "setup", "env.A"])
def test_text_that_linux_would_not_pass_to_a_program(field):
    longest = "x" * (MAX_ARGUMENT_BYTES - 2)
    load(RUN, f"{field}={longest}")
    subprocess.run(["true", longest], check=True)
    with pytest.raises(InputError, match=f"{field}: has over 131,000 bytes"):
        load(RUN, f"{field}={'字' * 50_000}")


def test_the_number_of_patterns():
    patterns = [f"(?P<m{index}>.)" for index in range(MAX_PATTERNS + 1)]
    assert load(RUN, f"metrics.patterns={json.dumps(patterns[1:])}").metrics.patterns == patterns[1:]
    with pytest.raises(InputError, match=r"has 101 entries. Use at most 100"):
        load(RUN, f"metrics.patterns={json.dumps(patterns)}")


def test_ranks_in_a_spec():
    assert load(RUN + "resources: {nodes: 8192, ranks_per_node: 8}").resources.nodes == 8192
    with pytest.raises(InputError, match="more than 65,536 ranks"):
        load(RUN + "resources: {nodes: 8193, ranks_per_node: 8}")


def test_ranks_in_a_table(monkeypatch):
    def server(at):
        cards = (Device(card, 8 * at + card, f"10.{at // 256}.{at % 256}.{card + 1}") for card in range(8))
        return Server(f"node{at}", tuple(cards))

    text = make_table([server(at) for at in range(512)]).text()
    assert parse_table(text, "t.json").rank_count == 4096
    with pytest.raises(InputError, match=r"(?s)4096 problems.*\n  and 4046 more$") as refusal:
        parse_table(text.replace("device_ip", "ip"), "t.json")
    assert len(str(refusal.value).splitlines()) == 52
    monkeypatch.setattr(parse, "MAX_RANKS", 4095)
    with pytest.raises(InputError, match=r"4,096 ranks. A job may have at most 4,095"):
        parse_table(text, "t.json")
