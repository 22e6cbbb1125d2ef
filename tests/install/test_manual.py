"""The manual's commands, specs and links still fit the product."""

import re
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
    line for block in blocks("sh") for line in re.findall(r"^(?:scripts/)?launch ([^#>\n]*)", block, re.M)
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
