"""The manual's commands, specs, messages and links still fit the product."""

import ast
import re
import runpy
import shlex

import click
import pytest
import yaml

from harness import ROOT
from ranklaunch.cli.main import COMMANDS, launch
from ranklaunch.spec.loading import load_spec

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(language):
    return [text for page in PAGES for kind, text in FENCED.findall(page.read_text()) if kind == language]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


LINES = {
    line
    for block in blocks("sh")
    for line in re.findall(r"^(?:scripts/)?launch (?!torchrun|--version)([^#>|\n]*)", block, re.M)
}
SPECS = [block for block in blocks("yaml") if re.search(r"^(run|recipe):", block, re.MULTILINE)]


def test_the_examples_are_found():
    assert len(LINES) > 20 and len(SPECS) > 5


@pytest.mark.parametrize("line", sorted({line.strip() for line in LINES}))
def test_a_command_is_understood(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = shlex.split(line)
    if words[0] not in COMMANDS:
        words.insert(0, "run")
    command = launch
    while isinstance(command, click.Group):
        command = command.get_command(None, words.pop(0))
    assert not command.make_context("launch", list(words)).args
    if words and words[0].startswith("jobs/"):
        assert (ROOT / words[0]).is_file()


@pytest.mark.parametrize("text", SPECS, ids=lambda text: text[:40])
def test_a_spec_is_accepted(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    spec, written = load_spec(tmp_path / "job.yaml"), yaml.safe_load(text)
    assert (spec.run, spec.recipe) == (written.get("run"), written.get("recipe"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', FENCED.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_generated_parts_are_current():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    stale = [
        page for page in script["FOLDER"].glob("*.md") if page.read_text() != script["current_text"](page)
    ]
    assert stale == [], "run scripts/reference"


def test_every_key_of_the_status_is_explained():
    page = (ROOT / "docs/reference/json.md").read_text()
    promised = (ROOT / "tests/promises/promised/json_keys.txt").read_text().splitlines()
    keys = {
        key.rpartition(".")[2] for key in promised if key.startswith("status.") and "versions." not in key
    }
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_the_messages_under_troubleshooting_are_the_products():
    files = [*ROOT.glob("launcher/ranklaunch/**/*.py"), *ROOT.glob("workers/ranklaunch_worker/**/*.py")]
    trees = (ast.parse(file.read_bytes()) for file in files)
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    texts = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    quoted = re.findall(r"^\| `([^`]*)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [part for message in quoted for part in message.split("…") if part.strip() not in texts] == []
