"""`synth topo`: list the built-in machines."""

import click

from synth.topologies import builtin_machines


@click.command()
def topo() -> None:
    """List the built-in machines."""
    for name, description in builtin_machines().items():
        click.echo(f"{name:16}{description}")
