"""`launch report`, on written run folders."""

import base64
import io
import json
import math
import random
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from shown_run import Page, ShownRun
from written_run import launch

from ranklaunch.curves import Curve
from ranklaunch.store.run import BLANK_CAUSE
from ranklaunch.submit.copied import CopiedRun
from ranklaunch.views.report import report_html
from ranklaunch.views.report.curves import thinned

CAUSE = BLANK_CAUSE | {"kind": "exception"}
MARKUP = '</script></title><!--"><blink onclick=x>&amp;'


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(tmp_path / "runs"))
    monkeypatch.chdir(tmp_path)
    return ShownRun(tmp_path / "runs/one")


def page_of(*runs):
    return Page(launch("report", *(getattr(run, "path", run) for run in runs), "-o", "-").out)


def write_events(run, *events):
    lines = (json.dumps({"time": when, "kind": kind, **fields}) + "\n" for when, kind, fields in events)
    run.run.events_file.write_text("".join(lines))


def phase(when, attempt, name):
    return when, "phase", {"attempt": attempt, "phase": name}


def test_it_writes_the_newest_run_and_prints_the_path(run, tmp_path):
    run.checkpoint(7, {"a.ckpt": b"data"})
    run.end(best_step=7, scores={"7": 0.25}, versions={"MindSpore": "2.10.0"})
    assert launch("report").out == f"{tmp_path / 'report.html'}\n"
    text = Page((tmp_path / "report.html").read_text()).text
    for expected in ("job succeeded", "7 best", "0.25", "run: x", "MindSpore 2.10.0", "No metrics"):
        assert expected in text


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [("absent", 2, "See `launch ls`"), ("-o runs", 2, "is a directory"), ("-o /dev/full", 1, "cannot write")],
)
def test_clear_errors(run, arguments, code, message):
    result = launch("report", *arguments.split())
    assert (result.code, result.raw) == (code, b"") and message in result.err


def test_curves_follow_the_latest_attempt_and_mark_restarts_and_non_finite_values(run):
    run.report(1, 0, {1: 8, 2: 6, 3: 50, 4: 50, 7: 50})
    run.report(1, 1, {1: 10, 2: 8, 3: 50})
    run.report(2, 0, {3: 2, 4: math.nan, 5: -math.inf, 6: math.inf})
    page = page_of(run)
    assert page.data["runs"][0]["restarts"] == [3]
    assert page.data["charts"][0][0] == {
        **{"reported": 6, "steps": [1, 2, 3, 4, 5, 6], "mean": [9, 7, 2, None, None, None]},
        **{"low": [8, 6, 2, None, None, None], "high": [10, 8, 2, None, None, None]},
        "non_finite": [[4, "NaN"], [5, "-Infinity"], [6, "Infinity"]],
    }
    assert "loss Infinity" in page.text


def test_thinning_hides_no_spike():
    values = {step: {0: 1.0, 1: 1.0} for step in range(20_000)}
    values |= {4321: {0: 90, 1: 90}, 4322: {0: -70, 1: -70}, 9999: {0: 501, 1: -499}}
    values[15_001] = {0: math.nan, 1: 1}
    whole = Curve()
    for step, by_rank in values.items():
        for rank, value in by_rank.items():
            whole.add(step, rank, value)
    curve = thinned(whole, 100)
    mean = dict(zip(curve.steps, curve.mean, strict=True))
    assert len(mean) <= 102 and [mean[step] for step in (0, 4321, 4322, 19_999)] == [1, 90, -70, 1]
    assert (min(curve.low), max(curve.high), curve.non_finite) == (-499, 501, [(15_001, "NaN")])


def test_the_timeline_leaves_out_the_time_before_a_resume(run):
    cause = CAUSE | {"message": "out of luck"}
    write_events(
        run,
        *(
            phase(0, 1, "starting"),
            phase(10, 1, "training"),
            (40, "restart", {"attempt": 1, "cause": cause, "delay": 1}),
        ),
        *(phase(41, 2, "starting"), phase(51, 2, "training")),  # and its driver is killed
        (9000, "warning", {"text": "the code has changed"}),
        *(phase(9001, 3, "training"), (9021, "finished", {"state": "succeeded"})),
    )
    run.report(2, 0, {5: 1}, when=81)
    run.end()
    page = page_of(run)
    for expected in ("1 failed", "out of luck", "2 lost", "3 succeeded", "training 1:20", "code has changed"):
        assert expected in page.text
    bars = [path["d"] for path in page.all("path") if path["data-kind"] == "training"]
    assert bars == ["M100 0h300v20h-300z", "M500 0h300v20h-300z", "M800 0h200v20h-200z"]


def test_live_lost_and_never_started_runs(run):
    run.writer.add_event("phase", attempt=1, phase="starting")
    assert "had not ended" in page_of(run).text
    run.writer.close()
    assert "attempt 1 lost" in page_of(run).text
    run.update(state="failed", ranks=[], cause=CAUSE | {"message": "the gang can never fit"})
    assert "the gang can never fit" in page_of(run).text


def test_a_job_that_its_cluster_refused_has_no_folder(run):
    class Refused(CopiedRun):
        def copy_into(self, folder, wanted):
            return self.without_driver("failed", "no such image")

    assert "no such image" in Page(report_html([Refused("k8s://space/job-1", None)])).text


def test_a_remote_run_is_fetched(run, tmp_path):
    run.report(1, 0, {1: 8})
    run.log(b"hello\n")
    run.image(1, "sample", Image.new("L", (2, 2)))
    run.writer.record_start({}, {})
    run.end()
    page = page_of(f"file://{shutil.move(run.path, tmp_path / 'mirror')}")
    assert (page.log, page.data["charts"][0][0]["mean"], len(page.all("img"))) == (["hello"], [8], 1)


def test_several_runs_share_the_charts_and_show_only_differing_settings(run, tmp_path):
    other = ShownRun(tmp_path / "other")
    run.run.spec_file.write_text("params: {lr: 0.1, seed: 1}")
    other.run.spec_file.write_text("params: {lr: 0.2, seed: 1, warm: 0}")
    run.report(1, 0, {1: 8})
    other.report(1, 0, {1: 7})
    other.report(1, 0, {1: 0.5}, "val/top1")
    page = page_of(run, other)
    assert [[curve and curve["mean"] for curve in chart] for chart in page.data["charts"]] == [
        [[8], [7]],
        [None, [0.5]],
    ]
    assert "Settings that differ params.lr 0.1 0.2 params.warm \N{EN DASH} 0 Metrics" in page.text


def test_a_large_gang_shows_its_slow_and_failed_ranks(run, tmp_path):
    run = ShownRun(tmp_path / "large", ranks=300)
    for rank in range(300):
        run.report(1, rank, {1: 99, 2: 0.75 if rank == 250 else 0.5, 3: 0.5}, "reader_cost")
    run.end(cause=CAUSE | {"rank": 299, "message": "x"}, stragglers=[{"rank": 250, "text": "it is slow"}])
    text = page_of(run).text
    assert "250 node-a 250 training 40 0.75 299 node-a 299 training 40 0.5 Left out: 268 ranks" in text
    assert "it is slow" in text


def test_markup_stays_text(run):
    text = MARKUP + "\ud800"
    run.run.record_file.write_text(json.dumps(run.run.record() | {"name": text, "id": text}))
    run.run.spec_file.write_text(f"run: {json.dumps(MARKUP)}")
    run.log(MARKUP.encode() + b"\n")
    run.report(1, 0, {1: 1}, text)
    run.image(1, text, Image.new("L", (2, 2)))
    run.writer.add_event("warning", text=text)
    run.writer.add_event("phase", attempt=1, phase=text)
    run.end(cause=CAUSE | {"message": text}, versions={text: text})
    for page in (page_of(run), page_of(run, run)):
        assert not page.all("blink") and not any("onclick" in attributes for _, attributes in page.tags)
        assert page.log == [MARKUP] and page.all("img")[0]["alt"] == f"{MARKUP} at step 1"
        assert page.text.count(MARKUP) >= 8


def test_only_images_inside_the_folder_are_embedded(run, tmp_path):
    Image.new("L", (5, 5)).save(tmp_path / "private.png")
    (run.path / "link.png").symlink_to(tmp_path / "private.png")
    names = [str(tmp_path / "private.png"), "../../private.png", "link.png", "run.json", "absent", "a\0"]
    for name in names:
        run.announce_image(1, name, name)
    run.image(1, "own", Image.new("L", (640, 2)))
    page = page_of(run)
    [image] = page.all("img")
    assert Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))).size == (320, 1)
    assert "outside the run folder: 6 images" in page.text


def test_a_link_in_place_of_a_log_or_the_spec_is_not_followed(run, tmp_path):
    (tmp_path / "private").write_text("not for the page\n")
    run.log(b"sixteen letters.\n")
    for path in (run.run.logs / "attempt-1" / "rank-0.stdout", run.run.spec_file):
        path.unlink()
        path.symlink_to(tmp_path / "private")
    assert "not for the page" not in launch("report", run.path, "-o", "-").out


def test_lines_that_lack_their_keys_are_skipped(run):
    run.report(1, 0, {1: 0.5})
    run.run.events_file.write_text('{}\n{"time": 1, "kind": "checkpoint"}\n{"time": 1, "kind": []}\n')
    with open(run.run.metrics_file(1), "a") as file:
        file.write('{"attempt": 1, "rank": 0, "step": 2, "time": 1, "name": "loss", "value": null}\n')
    run.end()
    assert "succeeded" in page_of(run).text
    assert launch("status", run.path, "--watch").code == 0
    assert len(launch("metrics", run.path, "--json").out.splitlines()) == 1


def test_a_long_log_keeps_whole_lines_of_its_start_and_end(run):
    run.log(b"".join(b"line %d\n" % number for number in range(200_000)))
    run.log(b"10%\r\x1b[1m99%\nERROR \xff" + b"x" * 5000, rank=1)
    page = page_of(run)
    *long, bar, cut = page.log
    gap = long.index("… the middle of this stream is left out …")
    numbers = [*range(gap), *range(200_000 - len(long) + gap + 1, 200_000)]
    assert long[:gap] + long[gap + 1 :] == [f"line {number}" for number in numbers] and gap > 1000
    assert bar == "99%" and cut.startswith("ERROR \\xffx") and cut.endswith("(3010 more characters)")
    assert "Left out: the middle of 1 stream." in page.text


def test_a_run_with_too_much_of_everything_stays_under_5_mb(run):
    rng = random.Random(0)
    for rank in range(2):
        points = [(1, step, {f"m{n}": -rng.random() / 1e9 for n in range(210)}) for step in range(130)]
        run.writer.add_metrics(1, {rank: points})
    for rank in range(150):
        run.log((b"<\xff>" * 30 + b"\n") * 200, rank)
    for step in range(130):
        run.image(step, f"sample {step % 20}", Image.frombytes("L", (140, 140), rng.randbytes(140 * 140)))
    html = launch("report", "-o", "-").out
    page = Page(html)
    assert len(html.encode()) < 5e6
    assert sum(image["alt"].endswith(tuple(map(str, range(110, 130)))) for image in page.all("img")) == 20
    for remark in (
        "Thinned: 200 curves",
        "Left out: 10 metrics",
        "entirely: 22 streams",
        "images. All are in",
    ):
        assert remark in page.text


def test_other_commands_do_not_load_the_reports_libraries():
    code = "import sys, ranklaunch.api, ranklaunch.cli.report; print({'jinja2', 'PIL'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
