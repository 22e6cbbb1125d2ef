"""`launch doctor`."""

import sys
from typing import Any

import click

from ranklaunch.cli import job_line, options
from ranklaunch.views.terminal import harmless


@job_line.command("doctor", needs_job=False)
@options.target_options
def command(line: job_line.JobLine, **where: Any) -> None:
    """Check each node, and run a small all-reduce."""
    from ranklaunch.api.targets import named_target
    from ranklaunch.cluster.interface import Target
    from ranklaunch.driver.doctor import examine

    if line.overrides and not line.file:
        raise click.UsageError("--set changes a spec, and so does -n. Name one, or a script.")
    spec = line.load() if line.file else None
    findings = examine(spec, named_target(**where) or Target(), options.remark)
    for place in dict.fromkeys(finding.place for finding in findings):
        click.echo(place)
        for finding in (finding for finding in findings if finding.place == place):
            click.echo(harmless(f"  {finding.level:<8}{finding.topic:<12}{finding.text}"))
            if finding.remedy:
                click.echo(f"{'':22}remedy: {finding.remedy}")
    sys.exit(any(finding.level == "FAIL" for finding in findings))
