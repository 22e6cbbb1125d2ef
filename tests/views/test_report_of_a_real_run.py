"""One real run with a restart, as TensorBoard and a browser show it."""

import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from shown_run import ShownRun, board

from harness import PATIENCE, Project
from ranklaunch.views.metrics import curves

MARKUP = '</script><img src=x onerror="alert(1)"><blink>&amp;'
PAINTED_PIXELS = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const count = ([r, g, b]) => data.filter((red, i) =>
        i % 4 == 0 && data[i + 3] > 150 && Math.hypot(red - r, data[i + 1] - g, data[i + 2] - b) < 9).length;
    return {first: count([47, 111, 222]), second: count([224, 123, 26]), alarm: count([204, 51, 64])};
}"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shown"), in_process=True)
    spec = project.spec(
        "illustrated.py",
        name=MARKUP,
        run=["python", "illustrated.py", MARKUP],
        framework="none",
        retry={"max": 1},
    )
    try:
        project.launch(spec, "--run-dir", "run")
        yield project
    finally:
        project.close()


@pytest.fixture
def page(tmp_path):
    """In a browser without a network. The test fails if the page complains or asks for anything."""
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH; scripts/setup-cluster-tests installs it"
    isolated = tmp_path / "chromium"
    as_root = "" if os.geteuid() == 0 else "--map-root-user"
    isolated.write_text(f'#!/bin/sh\nexec unshare --net {as_root} "{chromium}" "$@"\n')
    isolated.chmod(0o755)
    complaints, requests = [], []
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=isolated, args=flags)
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert (complaints, requests) == ([], [page.url])
        browser.close()


def open_report(page, project, *runs):
    path = project.launch("report", *runs).stdout.strip()
    page.goto(f"file://{path}")
    expect(page.locator(".readout p").first).to_be_visible()


def as_float32(pairs):
    with np.errstate(over="ignore"):
        return [(step, str(np.float32(float(value)))) for step, value in pairs]


def test_tensorboards_reader_returns_what_metrics_gives(done):
    points = [json.loads(line) for line in done.launch("metrics", "run", "--json").stdout.splitlines()]
    assert {point["attempt"] for point in points} == {1, 2}
    folder = done.folder / "run/tensorboard"
    for name in ("loss", MARKUP):
        for rank in (0, 1):
            own = [(p["step"], p["value"]) for p in points if (p["name"], p["rank"]) == (name, rank)]
            read = board(folder / f"rank-{rank}", drops_undone_steps=False)[name]
            assert as_float32(read) == as_float32(own)
        assert as_float32(board(folder / "mean")[name]) == as_float32(curves(points)[name].items())
    images = {step: Image.open(io.BytesIO(png)).tobytes() for step, png in board(folder / "images")[MARKUP]}
    assert images == {step: bytes([step] * 24) for step in (10, 20, 30)}


@pytest.mark.cluster
def test_the_report_in_a_browser(done, page):
    open_report(page, done, "run")
    assert page.locator("h1").inner_text() == MARKUP and page.title() == f"{MARKUP}: succeeded"
    assert page.locator(".chart h3").all_inner_texts() == ["loss", MARKUP]
    assert page.locator("blink, img[src=x]").count() == 0
    assert page.locator(".lane .badge").all_inner_texts() == ["failed", "succeeded"]
    assert "a crash on purpose" in page.locator(".lane summary").inner_text()
    assert page.get_by_alt_text(f"{MARKUP} at step 30").evaluate("image => image.naturalWidth") == 6

    loss, odd = page.locator(".chart").all()
    assert loss.locator("canvas").evaluate(PAINTED_PIXELS)["first"] > 200
    assert loss.locator(".readout").inner_text() == "0.05 at step 30 (0.03333 to 0.06667)"
    assert "NaN, Infinity, first at step 22" in odd.locator(".readout").inner_text()
    odd.get_by_label("log").check()
    painted = odd.locator("canvas").evaluate(PAINTED_PIXELS)
    assert painted["first"] > 200 and painted["alarm"] > 20

    lines = page.locator(".lines p > :last-child")
    page.get_by_label("Search the log").fill("<BLINK>&amp; from")
    expect(lines).to_have_text([f"{MARKUP} from step {step}" for step in (0, 0, 10, 10)])
    page.get_by_label("Rank", exact=True).select_option("1")
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect(lines).to_have_text([f"{MARKUP} from step 0"])
    page.get_by_label("Level").select_option("errors")
    page.get_by_label("regular expression").check()
    page.get_by_label("Search the log").fill("(")
    expect(page.get_by_role("status")).to_contain_text("Invalid regular expression")
    page.get_by_label("Search the log").fill(r"^\w+Error")
    expect(lines).to_have_text(["RuntimeError: a crash on purpose"])


@pytest.mark.cluster
def test_a_comparison_in_a_browser(done, page, tmp_path):
    other = ShownRun(tmp_path / "other")
    other.report(1, 0, {step: 1 for step in range(0, 40, 3)})
    other.report(1, 0, {1: float("nan")}, "never finite")
    other.log(b"the other log\n[WARNING] DISTRIBUTED(1) still connecting\n")
    open_report(page, done, "run", other.path)
    painted = page.locator("canvas").first.evaluate(PAINTED_PIXELS)
    assert painted["first"] > 200 and painted["second"] > 200
    assert page.locator("#differing code").get_by_text("retry.max").is_visible()
    assert page.get_by_text("the other log").is_hidden()
    page.locator("nav button").last.click()
    assert page.get_by_text("the other log").is_visible()
    assert page.get_by_text("still connecting").count() == 0
    page.get_by_label("hide framework noise").last.uncheck()
    assert page.get_by_text("still connecting").is_visible()
