"""`synth run`: execute a plan on this host, check it and time it."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import click

from synth.commands.options import command
from synth.model.errors import InputError
from synth.runtime.bench.config import BenchmarkConfig, require_torch


def _config_options(function: Any) -> Any:
    special: dict[type, dict[str, Any]] = {
        bool: {"is_flag": True},
        tuple: {"multiple": True, "metavar": "SIZE"},
    }
    for field in reversed(dataclasses.fields(BenchmarkConfig)):
        flag, kind, text = field.metadata.values()
        settings = special.get(
            kind, {"type": kind, "default": field.default, "show_default": bool(field.default)}
        )
        function = click.option(flag, field.name, help=text, **settings)(function)
    return function


@command("json")
@click.argument("plan", type=click.Path(path_type=Path))
@_config_options
@click.option("--single-process", is_flag=True, help="Run all ranks in this process, on the devices present.")
def run(plan: Path, single_process: bool, as_json: bool, **options: Any) -> None:
    """Execute a plan on local ranks, check it against torch, and time it."""
    config = BenchmarkConfig.parse(options)
    if single_process and (config.baseline or config.engine or config.backend != "auto"):
        raise InputError(
            "--single-process uses no process group: leave out --baseline, --engine and --backend"
        )
    require_torch()
    from synth.runtime.bench.local import run_in_process, run_locally

    result = run_in_process(plan, config) if single_process else run_locally(plan, config)
    click.echo(json.dumps(result.document) if as_json else result.table)
    if not result.ok:
        raise click.exceptions.Exit(1)
