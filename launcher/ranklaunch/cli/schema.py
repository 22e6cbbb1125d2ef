"""`launch schema`."""

import click


@click.command("schema")
def command() -> None:
    """Print the spec's JSON Schema, for editors."""
    from ranklaunch.spec.schema import schema_text

    click.echo(schema_text(), nl=False)
