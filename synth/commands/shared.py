"""Options that several commands take."""

import click

from synth.commands.machine import Command
from synth.model.collective import COLLECTIVES
from synth.model.targets import TARGETS

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
loader_option = click.option(
    "--target",
    metavar="NAME",
    help="The runtime whose rules apply. [default: the one that the file is written for]",
)


def collective_options(command: Command) -> Command:
    """What to do, for which runtime, and how long to search."""
    options = [
        click.option("--collective", required=True, metavar="NAME", help=f"One of {', '.join(COLLECTIVES)}."),
        click.option(
            "--root", type=int, metavar="RANK", help="Of broadcast, reduce, gather or scatter. [default: 0]"
        ),
        click.option("--size", metavar="SIZE", help="The whole buffer, as in nccl-tests. [default: 1GiB]"),
        click.option("--target", metavar="NAME", help=f"One of {', '.join(TARGETS)}. [default: msccl]"),
        click.option(
            "--all-routes", is_flag=True, help="For study: count routes that no runtime can choose."
        ),
        click.option(
            "--time-limit", type=float, metavar="SECONDS", help="Stop searching then, with the best so far."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command
