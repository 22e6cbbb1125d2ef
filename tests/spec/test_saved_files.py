"""Specs, rank tables and hccn.conf as editors, web pages and input methods leave them."""

import codecs

import pytest

from ranklaunch.agent.host.cards import read_hccn_conf
from ranklaunch.driver.tables import read_table
from ranklaunch.errors import InputError
from ranklaunch.plan.ranktable import Device, Server, make_table
from ranklaunch.spec.loading import load_spec

SPEC = """\
name: 训练 one
run: |
  python train.py \\
    --lr ${params.lr}
params:
  lr: 1e-2
framework: mindspore
cwd: per_rank
resources: {device: ascend}
ascend: {rank_table: none, bind_cpus: off}
timeouts: {step: auto, stop: 1m}
checkpoints: {ranks: all, best: {metric: loss, mode: min}}
check_replicas: false
slurm: {time: UNLIMITED}
storage: s3://bucket/runs
"""
TABLE = make_table([Server("节点", (Device(0, 0, "10.0.0.1"), Device(1, 1, "10.0.0.2")))]).text()
HCCN = "# 网卡\naddress_0=10.0.0.1\nnetmask_0=255.0.0.0\naddress_1=10.0.0.2\n"
FILES = {"spec": (SPEC, load_spec), "table": (TABLE, read_table), "hccn": (HCCN, read_hccn_conf)}
SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16 from PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 BE": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "trailing blanks": lambda text: text.replace("\n", "  \n").encode(),
    "trailing tabs": lambda text: text.replace("\n", "\t\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "empty lines around": lambda text: f"\n \n{text}\n\t\n".encode(),
}


def full_width(text):
    return "".join(chr(ord(character) + 0xFEE0) for character in text)


@pytest.fixture
def read(tmp_path):
    def read(kind, data):
        (tmp_path / "file").write_bytes(data.encode() if isinstance(data, str) else data)
        return FILES[kind][1](tmp_path / "file")

    return read


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("how", SAVED)
def test_it_reads_as_the_clean_file_does(read, kind, how):
    assert read(kind, SAVED[how](FILES[kind][0])) == read(kind, FILES[kind][0])


@pytest.mark.parametrize("change", [str.upper, str.title])
@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("spec", ["mindspore", "per_rank", "ascend}", "none", "off", "auto", "1m", "all", "min", "false"]),
        ("spec", ["UNLIMITED", "s3"]),
        ("table", ["completed", "server_list", "device_id"]),
        ("hccn", ["address", "netmask"]),
    ],
)
def test_fixed_words_in_another_case(read, kind, words, change):
    text = FILES[kind][0]
    for word in words:
        assert word in text
        text = text.replace(word, change(word))
    assert read(kind, text) == read(kind, FILES[kind][0])


def test_a_built_in_recipe_in_another_case(read):
    assert read("spec", "recipe: ResNet50").recipe == "resnet50"


@pytest.mark.parametrize("start", [full_width("address_1="), "\ufeffaddress_1=", "address_1\u00a0=\u3000"])
def test_no_address_is_hidden_by_a_look_alike(read, start):
    assert read("hccn", HCCN.replace("address_1=", start)) == {0: "10.0.0.1", 1: "10.0.0.2"}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_named(read, kind, encoding):
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        read(kind, FILES[kind][0].replace("\\u8282", "节").encode(encoding))


@pytest.mark.parametrize(
    ("kind", "clean", "typed", "message"),
    [
        ("spec", "  lr:", "\tlr:", ":6: .*no tabs"),
        ("spec", "cwd:", "CWD:", ":8: .*Did you mean cwd"),
        ("spec", "mindspore", full_width("mindspore"), ":7: .*full-width"),
        ("spec", "训练 one", r'"C:\Users\me"', ":1: .*backslashes in single quotes"),
        ("spec", "训练 one", r'"\UFFFFFFFF"', ":1: .*no character"),
        ("spec", "训练 one", r'"\ud83d"', ":1: name is not valid Unicode"),
        ("table", "{\n", "// mine\n{\n", "line 1: JSON has no comments"),
        ("table", '"1.0",', '"1.0", # new', "line 3: JSON has no comments"),
        ("table", "completed", full_width("completed"), f"{full_width('completed')}.*plain ASCII"),
        ("hccn", "10.0.0.2", "10.0.0.2.", ":4: .*not an IP address"),
    ],
)
def test_what_cannot_be_forgiven_is_named(read, kind, clean, typed, message):
    with pytest.raises(InputError, match=message):
        read(kind, FILES[kind][0].replace(clean, typed, 1))
