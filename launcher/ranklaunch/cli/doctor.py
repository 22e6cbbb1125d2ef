"""`launch doctor`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ranklaunch.cli import every_node, job_line, options
from ranklaunch.errors import InputError
from ranklaunch.views.terminal import harmless

if TYPE_CHECKING:
    from ranklaunch.control.health import Finding


@job_line.command("doctor", needs_job=False)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Also write all that was found into one JSON file, without secrets.",
)
@options.target_options
def command(line: job_line.JobLine, report: Path | None, **where: Any) -> None:
    """Check each node, and run a small all-reduce."""
    from ranklaunch.api.targets import fitted_to
    from ranklaunch.driver.doctor import examine

    if line.overrides and not line.file:
        raise click.UsageError("--set changes a spec, and so does -n. Name one, or a script.")
    spec = line.load() if line.file else None
    with every_node.target_of(where) as target:
        if report:
            _write(report, {})  # a bad path is told before the checks
        findings, found = examine(spec and fitted_to(target, spec), target, options.remark)
        _show(findings)
        if report:
            _write(report, found)
            options.remark(f"the report is in {report}")
        sys.exit(any(finding.level == "FAIL" for finding in findings))


def _write(file: Path, report: dict[str, Any]) -> None:
    try:
        file.write_text(json.dumps(report, indent=1) + "\n")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. Choose another place.") from None


def _show(findings: list[Finding]) -> None:
    for place in dict.fromkeys(finding.place for finding in findings):
        click.echo(place)
        for finding in (finding for finding in findings if finding.place == place):
            click.echo(harmless(f"  {finding.level:<8}{finding.topic:<12}{finding.text}"))
            if finding.remedy:
                click.echo(f"{'':22}remedy: {finding.remedy}")
