"""A comparison as a table for the terminal, and as CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from synth.comparison.entries import Entry, Status
from synth.comparison.result import FIGURES, Comparison
from synth.model.units import format_size

_COLUMNS = ("name", "size_bytes", "status", *FIGURES, "form", "notes")
_FORMULA_STARTS = ("=", "+", "-", "@")


def comparison_table(comparison: Comparison) -> str:
    sizes, bound = comparison.sizes, comparison.solution.bound
    scope = "any algorithm" if bound.scope == "any" else "reduce and broadcast trees"
    span = " to ".join(dict.fromkeys(map(format_size, (sizes[0], sizes[-1]))))
    lines = [
        f"{comparison.demand.collective.name} of {span}"
        f" on {comparison.topology.name} ({comparison.demand.ranks} GPUs)",
        f"  bound: algbw {bound.algbw_GBps:.6g} GB/s, proven for {scope}",
        "",
        *(_one_size(comparison) if len(sizes) == 1 else _many_sizes(comparison)),
        "",
        "All times are predicted by one simulator. Every baseline is verified, and tuned for each size.",
    ]
    return "\n".join(lines + [f"{name}: {remark}." for name, remark in remarks(comparison)])


def remarks(comparison: Comparison) -> list[tuple[str, str]]:
    """What the reader should know of each entry, by name."""
    found = []
    for entry in comparison.entries:
        if entry.name == "taccl":
            found.append((entry.name, "our reimplementation of the published method, not its authors' code"))
        sizes = defaultdict(list)
        for size, score in entry.scores.items():
            for note in score.notes:
                sizes[note].append(format_size(size))
        found += [
            (entry.name, note + f" (at {', '.join(where)})" * (len(where) < len(entry.scores)))
            for note, where in sizes.items()
        ]
        if entry.status is not Status.OK:
            found.append((entry.name, f"{entry.status}: {entry.reason}"))
    return found


def ranked(comparison: Comparison, size: int) -> list[Entry]:
    """Fastest first, and those without a score last."""
    return sorted(
        comparison.entries, key=lambda e: e.scores[size].prediction.time_s if size in e.scores else 1e300
    )


def _one_size(comparison: Comparison) -> list[str]:
    size = comparison.sizes[0]
    rows = [["", "predicted us", "algbw GB/s", "busbw GB/s", "link limit", "time / ours", "made in", "form"]]
    for entry in ranked(comparison, size):
        if (score := entry.scores.get(size)) is None:
            rows.append([entry.name, entry.status, *[""] * 6])
            continue
        found = score.prediction
        rates = found.algbw_GBps, found.algbw_GBps * comparison.demand.bus_factor, found.link_algbw_GBps
        made = "" if score.seconds is None else f"{score.seconds:.1f} s"
        ratio = f"{comparison.times_ours(entry, size):.3f}"
        rows.append([entry.name, f"{found.time_us:,.1f}", *map(figure, rates), ratio, made, score.form])
    return _aligned(rows)


def _many_sizes(comparison: Comparison) -> list[str]:
    entries = comparison.applicable
    rows = [
        ["predicted us", *(entry.name for entry in entries), "our algbw", "our busbw", "best other / ours"]
    ]
    for size in comparison.sizes:
        times = [
            f"{e.scores[size].prediction.time_us:,.1f}" if size in e.scores else e.status for e in entries
        ]
        algbw, rival = entries[0].scores[size].prediction.algbw_GBps, comparison.rival(size)
        gain = f"{comparison.times_ours(rival, size):.3f} ({rival.name})" if rival else ""
        rows.append(
            [format_size(size), *times, figure(algbw), figure(algbw * comparison.demand.bus_factor), gain]
        )
    return _aligned(rows)


def figure(value: float) -> str:
    """Four digits or so, never with an exponent."""
    return f"{value:,.{1 if value >= 100 else 2 if value >= 1 else 4}f}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and last columns are text, and the rest figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]).rstrip()
        for row in rows
    ]


def comparison_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_COLUMNS, *([_cell(row[key]) for key in _COLUMNS] for row in comparison.rows())])
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    value = "; ".join(value) if isinstance(value, list) else value
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
