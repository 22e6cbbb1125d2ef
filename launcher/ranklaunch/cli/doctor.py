"""`launch doctor`."""

import sys
from pathlib import Path
from typing import Any

import click

from ranklaunch.cli import options
from ranklaunch.views.terminal import harmless


@click.command("doctor")
@click.argument(
    "spec_file", metavar="[SPEC]", required=False, type=click.Path(path_type=Path, readable=False)
)
@options.set_option
@options.target_options
def command(spec_file: Path | None, overrides: list[str], **where: Any) -> None:
    """Check each node, and run a small all-reduce."""
    from ranklaunch.api.targets import named_target
    from ranklaunch.cluster.interface import Target
    from ranklaunch.driver.doctor import examine
    from ranklaunch.spec.loading import load_spec

    if overrides and not spec_file:
        raise click.UsageError("--set changes a spec. Name one.")
    spec = load_spec(spec_file, overrides) if spec_file else None
    findings = examine(spec, named_target(**where) or Target(), options.remark)
    for place in dict.fromkeys(finding.place for finding in findings):
        click.echo(place)
        for finding in (finding for finding in findings if finding.place == place):
            click.echo(harmless(f"  {finding.level:<8}{finding.topic:<12}{finding.text}"))
            if finding.remedy:
                click.echo(f"{'':22}remedy: {finding.remedy}")
    sys.exit(any(finding.level == "FAIL" for finding in findings))
