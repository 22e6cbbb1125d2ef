"""The live view: its lines, and `launch status --watch` on a real pseudo-terminal."""

import os
import re
import signal
import subprocess
import time

import pytest
from rich.cells import cell_len
from written_run import WrittenRun, launch

from harness import PATIENCE, wait_until
from pseudo_terminal import Terminal
from ranklaunch.views.panel import panel
from ranklaunch.views.terminal import harmless

ROW = {"phase": "training", "pid": 1, "step": 40, "step_seconds": 0.2, "data_seconds": 0.004}
ROW |= {"compute_seconds": 0.15, "cpu_percent": 180, "memory_bytes": 5 << 30}
ROW |= {"card_percent": 91, "card_memory_bytes": 28 << 30}
SLOW = {"rank": 1, "reason": "data", "excess_seconds": 0.03, "share": 0.15, "lost_seconds": 12.0}
SLOW |= {"ongoing": True, "text": "rank 1 is slow: why"}


def rows(count):
    return [ROW | {"rank": n, "host": f"node-{n // 8}", "device": n % 8} for n in range(count)]


@pytest.fixture
def run(tmp_path):
    run = WrittenRun(tmp_path / "run")
    pace = {
        "steps_per_second": 5,
        "samples_per_second": 1280,
        "eta_seconds": 72,
        "stepped_at": time.time() + 999,
    }
    run.update(step=40, total_steps=400, phase="training", ranks=rows(8), pace=pace)
    run.update(metrics={"batch_cost": 0.2, "loss": 0.5, "val/top1": 0.9, "a": 1, "g_loss": 2})
    run.update(loss_trend=[[0, 4], [10, 2], [20, 1], [30, 0.5]])
    return run


def shown(run, columns=80, lines=24, checkpoint=None, **fields):
    drawn = panel(run.run.status() | fields, checkpoint, 61, os.terminal_size((columns, lines)))
    assert not re.search(r"\x1b(?!\[[\d;]*m)", "".join(drawn))
    return [harmless(line) for line in drawn]


def ranks_in(lines):
    return [int(line.split()[0]) for line in lines if re.match(r" *\d+ +\S*node", line)]


def test_eight_ranks_with_their_cards_fit_80_by_24(run):
    saved = {"step": 30, "time": run.run.status()["heartbeat"] - 5}
    lines = [" ".join(line.split()) for line in shown(run, checkpoint=saved, stragglers=[SLOW])]
    assert re.fullmatch(r"── job-\S+ training 1:01 ─+", lines[0])
    assert re.fullmatch(r"step 40/400 ━+─+ 10% ETA 1:12", lines[1])
    assert lines[2:7] == [
        "loss 0.5 █▄▂▁ val/top1 0.9 g_loss 2 a 1",
        "5.0 steps/s 1,280 samples/s checkpoint: step 30, 0:05 ago",
        "rank 1 is slow: data +30 ms a step (15%), 12.0 s lost",
        "rank host dev phase step step time data wait compute CPU mem card",
        "0 node-0 0 training 40 200 ms 4.0 ms 150 ms 180% 5.0G 91%",
    ]
    assert ranks_in(lines) == list(range(8))
    assert shown(run, columns=120)[-1].endswith("91%     28.0G")


@pytest.mark.parametrize("ranks", [0, 1, 12, 1024])
def test_it_fits_any_terminal(run, ranks):
    wide = [row | {"host": f"训练节点-{'x' * 60}-{row['rank']}", "step": 10**9} for row in rows(ranks)]
    for columns, height in [(1, 1), (10, 5), (40, 12), (80, 24), (250, 70)]:
        lines = shown(run, columns, height, ranks=wide, stragglers=[SLOW])
        assert len(lines) < height and all(cell_len(line) < max(2, columns) for line in lines)


def test_a_large_gang_shows_its_outliers(run):
    gang = rows(64)
    odd = {
        9: {"phase": "failed"},
        20: {"step": 3},
        33: {"data_seconds": 0.1},
        47: {"card_percent": 20},
        60: {"memory_bytes": 20 << 30},
    }
    for rank, difference in odd.items():
        gang[rank] |= difference
    lines = shown(run, 200, 200, ranks=gang, stragglers=[SLOW | {"rank": 55}])
    assert len(ranks_in(lines)) == 8 and set(ranks_in(lines)) >= {*odd, 55}
    assert lines[-2].split()[:5] == ["all", "training", "40", "200", "ms"] and "of 64 ranks" in lines[-1]
    assert len(ranks_in(shown(run, 200, 200, ranks=gang[:63]))) == 63
    assert {9, 20} <= set(ranks_in(shown(run, ranks=gang[:24])))


def test_a_ranks_text_stays_text(run):
    lines = shown(
        run, 200, metrics={"[red]x[/]:smile:\x1b[2J\ny": "NaN"}, ranks=[rows(1)[0] | {"host": "[/b]\a"}]
    )
    assert "[red]x[/]:smile: y nan" in lines and "[/b]" in lines[-1]


def test_a_gang_that_has_stalled_shows_no_throughput(run):
    status = run.run.status()
    lines = shown(run, pace=status["pace"] | {"stepped_at": status["heartbeat"] - 90})
    assert lines[3].startswith("no step for 1:30")


def test_a_status_without_the_optional_keys_is_shown(tmp_path):
    assert ranks_in(shown(WrittenRun(tmp_path / "old"))) == [0, 1]


def test_the_list_prefers_a_result_to_a_timing(run, monkeypatch):
    monkeypatch.setenv("LAUNCH_RUNS_DIR", str(run.path.parent))
    run.end(metrics={"batch_cost": 0.2, "ips": 3, "psnr": 31})
    assert "psnr 31" in launch("ls").out


def test_watching_follows_a_run_through_a_resize_to_its_end(project, run):
    with Terminal() as terminal:
        watch = terminal.start(project, "status", run.path, "--watch")
        terminal.showing("ETA 1:12")
        for number in range(30):
            run.writer.add_event("note", text=f"remark {number} \x1b[2J[bold]")
        terminal.showing("remark 29")
        terminal.resize(120, 30)
        terminal.showing("card mem")
        run.end(stragglers=[SLOW])
        assert watch.wait(PATIENCE) == 0
        text = terminal.text()
    assert re.findall(r"remark (\d+) \[bold\]", text) == [str(number) for number in range(30)]
    assert text.count("step time") == 1 and "ETA" not in text
    assert "\nsucceeded  job-" in text and "\nstraggler  rank 1 is slow: why\n" in text


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_terminal_is_left_clean(project, run, ending):
    run.writer.add_event("note", text="kept")
    with Terminal() as terminal:
        watch = terminal.start(project, "status", run.path, "--watch")
        terminal.showing("step time")
        modes = set(terminal.screen.mode)
        watch.send_signal(ending)
        wait_until(lambda: terminal.text().endswith("] kept"), "the view was erased")
        assert terminal.screen.mode == modes and not terminal.screen.cursor.hidden
    assert run.run.is_live()


@pytest.mark.parametrize("env", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_plain_lines_come_instead(project, run, env):
    with Terminal(200) as terminal:
        watch = terminal.start(project, "status", run.path, "--watch", **env)
        terminal.showing("] step 40/400  ETA 1:12  loss 0.5  val/top1 0.9  g_loss 2  a 1  batch_cost 0.2")
        run.writer.close()
        assert watch.wait(PATIENCE) == 0
        assert "\nlost " in terminal.text() and b"\x1b" not in terminal.received


def test_watching_ends_with_its_pipe(project, run):
    watch = project.start("status", run.path, "--watch", stdout=subprocess.PIPE)
    assert b"ETA 1:12" in watch.stdout.readline()
    watch.stdout.close()
    run.writer.add_event("note", text="for nobody")
    assert project.finish(watch, code=1) == ""


def test_watch_and_json_exclude_each_other(run):
    refused = launch("status", run.path, "--watch", "--json")
    assert refused.code == 2 and "not both" in refused.err
