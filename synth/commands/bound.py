"""`synth bound`: the limit and the links that set it."""

import json
from typing import Any

import click

from synth import api
from synth.commands.machine import machine_options
from synth.commands.shared import collective_options, json_option
from synth.model.topology import Topology
from synth.report.summary import bound_summary


@click.command()
@collective_options
@json_option
@machine_options
def bound(topology: Topology, as_json: bool, **options: Any) -> None:
    """Prove a collective's limit, and name the links that set it."""
    found = api.bound(topology, **options)
    click.echo(json.dumps(found.to_json()) if as_json else bound_summary(found))
