"""Placeholders in `run`, checked against real bash."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ranklaunch.spec.command import build_command, placeholders

SHOW = r'show() { printf "%s\0" "$@"; }; X=x; unset U' + "\n"
VALUES = [
    "",
    "a",
    "2",
    "a,b",
    "a  b",
    "it's",
    '"',
    "$X",
    "$(echo a)",
    "`echo a`",
    "*",
    "\\",
    "a\nEND\n\tb",
    "é;#",
]
# @ stands for the placeholder in the script, and for its value in the arguments.
CONTEXTS = [
    ("show @ z", ["@", "z"]),
    ("show --a=@@", ["--a=@@"]),
    ('show "a @ b" "@"', ["a @ b", "@"]),
    ("show 'a @ $X' '@'", ["a @ $X", "@"]),
    ("show \"it's @\" '\"@'", ["it's @", '"@']),
    (r"show $'\t\'@\t' @", ["\t'@\t", "@"]),
    (r"show \' @ \" @ \\@ '\' @", ["'", "@", '"', "@", "\\@", "\\", "@"]),
    ('show $X"@" "$X@" {p,@q}', ["x@", "x@", "p", "@q"]),
    ("show @>&1", ["@"]),
    ('show "$(printf %s. @ "@" \'@\')"', ["@.@.@."]),
    ("show \"`printf %s. @ '@'`\"", ["@.@."]),
    ('show "$(case a in a) printf %s. @;; esac)"', ["@."]),
    ('show ${U:-@} "${U:-@}" "${U:-"it\'s"}" \'@\'', ["@", "@", "it's", "@"]),
    ('(show @); A=@; show "$A"', ["@", "@"]),
    ("# it's @\nshow a#b ${#X} '@';# \"\nshow @", ["a#b", "1", "@", "@"]),
    ("show $((1<<2)) '@'", ["4", "@"]),
    ('show "$(cat <<<@.)"', ["@."]),
    ("cat <<END\nit's \"@\" $X\nEND\nshow '@'", ['it\'s "@" x\n@']),
    ("cat <<'END'\n'@' $X \\ `\nEND\nshow @", ["'@' $X \\ `\n@"]),
    ("cat <<-END\n\t@\n\tEND\nshow @", ["@\n@"]),
]


def arguments(script, value):
    command = build_command(SHOW + script.replace("@", "${params.v}"), {"params.v": value})
    done = subprocess.run(command.argv, env=os.environ | command.variables, capture_output=True, check=True)
    return done.stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(("script", "expected"), CONTEXTS)
def test_a_value_arrives_unchanged_in_every_context(script, expected):
    for value in VALUES:
        assert arguments(script, value) == [word.replace("@", value) for word in expected]


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.text("a1 '\"\\$`(){}*?~!#&;<>|=,\n\t"))
def test_any_value_is_one_argument(value):
    assert arguments("show @ \"@\" '@' $'@'", value) == [value] * 4


def test_a_number_serves_in_arithmetic():
    assert arguments("show $((@*2)) $((@>1))", "21") == ["42", "1"]


def test_plain_values_stay_readable():
    assert build_command("a --lr ${params.lr}", {"params.lr": "1e-4"}) == (["bash", "-c", "a --lr 1e-4"], {})


def test_the_shell_keeps_its_own_and_escaped_and_commented_ones():
    assert placeholders(r"a ${HOME} \${params.a} ${checkpoint.dir} # ${params.b}") == ["checkpoint.dir"]
    assert arguments(r"show ${X} \@ @", "a b") == ["x", "${params.v}", "a b"]


def test_a_list_needs_no_shell():
    values = {"params.a": "${params.b} '", "params.b": [1, "é"], "checkpoint.file": ""}
    command = build_command(["x", "-a=${params.a}", "${params.b}", "${checkpoint.file}", "${X}"], values)
    assert command == (["x", "-a=${params.b} '", '[1, "é"]', "", "${X}"], {})
