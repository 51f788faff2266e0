"""Looks for cliffs in random requests, and for baselines that beat ours, and prints the worst ten of each.

A cliff is a larger size, a faster link or one more host that costs over 3% which the bound does not explain.
The exit status is 1 if there is one, or if ours is over 1% behind a baseline that the target could run.
"""

import gc
import logging
import sys
from collections.abc import Iterator
from typing import NamedTuple

import click
from random_cases import Case, cost_of_change
from tables import Table

import synth
from synth.comparison.baselines import BASELINES

MOST_COST, MOST_BEHIND, WORST = 0.03, 0.01, 10


class Finding(NamedTuple):
    loss: float
    seed: int
    case: str
    what: str


def behind_baselines(seed: int, case: Case) -> tuple[synth.Solution, list[Finding]]:
    """A runtime skips a file whose chunks do not divide the call, so such a baseline does not count."""
    names = [
        name for name, each in BASELINES.items() if case.collective in each.collectives and name != "taccl"
    ]
    found = synth.compare(case.topo, case.collective, baselines=names, **case.options)
    ours, size = found.solution, case.options["size"]
    scores = [
        (entry.name, entry.scores[size]) for entry in found.entries if entry.name in names and entry.scores
    ]
    return ours, [
        Finding(ours.time_us / score.prediction.time_us - 1, seed, str(case), name)
        for name, score in scores
        if not ours.exports
        or (len(score.files) > 1 and size % int(score.form.split()[0].replace(",", "")) == 0)
    ]


def cliffs(seed: int, case: Case, before: synth.Solution) -> Iterator[Finding]:
    for change, other in case.changes(seed):
        yield Finding(cost_of_change(before, other.solve()), seed, str(case), change)


def show(caption: str, findings: list[Finding], limit: float) -> int:
    """Returns how many are over the limit."""
    over = sum(each.loss > limit for each in findings)
    rows = (
        [each.seed, each.case, each.what, f"{each.loss:.1%}"]
        for each in sorted(findings, reverse=True)[:WORST]
    )
    caption = f"{caption}: {over} of {len(findings)} are over {limit:.0%}."
    Table(caption=caption, labels=["Seed", "Request", "Against"], figures=["Loss"], rows=rows).show()
    return over


@click.command(help=__doc__)
@click.option("--cases", default=200, show_default=True, type=click.IntRange(1), help="How many requests.")
@click.option("--first-seed", default=0, show_default=True, help="That of the first request.")
@click.option(
    "--gpus", default=32, show_default=True, type=click.IntRange(4), help="The most in a random graph."
)
def main(cases: int, first_seed: int, gpus: int) -> None:
    logging.disable(logging.WARNING)
    gc.set_threshold(200_000)  # as the command does
    changes, baselines = list[Finding](), list[Finding]()
    for seed in range(first_seed, first_seed + cases):
        case = Case.drawn(seed, gpus)
        ours, behind = behind_baselines(seed, case)
        baselines += behind
        changes += cliffs(seed, case, ours)
        click.echo(f"{seed}: {case}: {ours.algbw_GBps / ours.bound.algbw_GBps:.1%} of the bound", err=True)
    over = show("Changes", changes, MOST_COST) + show("Baselines", baselines, MOST_BEHIND)
    sys.exit(1 if over else 0)


if __name__ == "__main__":
    main()
