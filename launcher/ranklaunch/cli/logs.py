"""`launch logs`."""

import io
import re
import sys
from collections import deque

import click

from ranklaunch.cli import options
from ranklaunch.errors import InputError
from ranklaunch.store import logs
from ranklaunch.store.run import LIVE_STATES, RunFolder
from ranklaunch.submit.handles import open_run
from ranklaunch.text import numbers_in, rank_ranges
from ranklaunch.views.logs import LEVELS, LineFilter, LogReader, Selection, tag


@click.command("logs")
@options.run_argument
@click.option(
    "--rank", "ranks", metavar="0,2-3", help="Only these ranks; `scheduler` is MindSpore's scheduler."
)
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt.")
@click.option("--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream.")
@click.option(
    "--level", type=click.Choice(LEVELS, case_sensitive=False), help="Only lines of this level or above."
)
@click.option("--grep", metavar="RE", help="Only lines that match this regular expression.")
@click.option("--tail", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N lines.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends. Ctrl-C only stops following.")
@click.option("--raw", is_flag=True, help="One rank's bytes, exactly as it wrote them.")
def command(
    reference: str | None,
    ranks: str | None,
    attempt: int | None,
    stream: str | None,
    level: str | None,
    grep: str | None,
    tail: int | None,
    follow: bool,
    raw: bool,
) -> None:
    """Print the ranks' output, merged by time."""
    run = open_run(reference, ["logs"])
    status = run.status()
    is_live = status["state"] in LIVE_STATES
    chosen = _parse_ranks(ranks, run, len(status["ranks"]), is_live) if ranks is not None else None
    if attempt and attempt > status["attempts"] and not (follow and is_live):
        raise InputError(
            f"the run has had {status['attempts']} attempt(s), so there is no attempt {attempt}."
        )
    if raw:
        chosen = {0} if chosen is None and len(status["ranks"]) == 1 else chosen
        if chosen is None or len(chosen) != 1 or level or grep:
            raise InputError(
                "--raw gives one rank's bytes unfiltered. Add --rank N, and leave out --level and --grep."
            )
    try:
        line_filter = LineFilter(level, re.compile(grep) if grep else None)
    except (re.error, OverflowError) as error:
        raise InputError(
            f"--grep {grep}: not a regular expression ({error}). Escape what is meant as text."
        ) from None

    def lines_of(block: logs.Block) -> list[bytes]:
        if raw:
            return io.BytesIO(block.data).readlines()
        prefix = tag(block)
        return [f"{prefix}{line}\n".encode() for line in line_filter.lines(block)]

    output, reader = sys.stdout.buffer, LogReader(run, Selection(chosen, attempt, stream))
    if tail is not None:
        reader.skip_to_the_last(tail, lines_of)
        so_far = reader.new_blocks(not (follow and is_live), raw)
        output.writelines(deque((line for block in so_far for line in lines_of(block)), tail))
        output.flush()
    for block in reader.all_blocks(follow, raw) if tail is None or follow else ():
        output.write(block.data if raw else b"".join(lines_of(block)))
        if follow:
            output.flush()
    output.flush()


def _parse_ranks(text: str, run: RunFolder, world_size: int, is_live: bool) -> set[int]:
    known = {source.rank for source in logs.sources(run.logs)} | set(range(world_size))
    ranks = set()
    for part in text.split(","):
        if (named := [logs.SCHEDULER] if part.strip() == "scheduler" else numbers_in(part, 10**5)) is None:
            raise InputError(f"--rank {text}: expected ranks and ranges, as in 0,2-3.")
        ranks.update(named)
    if (absent := ranks - known - {logs.SCHEDULER}) and (world_size or not is_live):
        present = rank_ranges(known - {logs.SCHEDULER}) or "none"
        raise InputError(f"the run has no rank {rank_ranges(absent)}. Its ranks: {present}.")
    return ranks
