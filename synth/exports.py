"""A tuned schedule as the files that its target loads."""

from synth.emit.lower import lower
from synth.emit.msccl_writer import to_xml
from synth.model.program import Program
from synth.model.units import format_size
from synth.request import Request
from synth.results import Export
from synth.tuning.ranges import Window


def export(window: Window, request: Request) -> tuple[Export, ...]:
    target, candidate, name = request.target, window.choice.candidate, request.demand.collective.name
    schedule, ranks = candidate.schedule, request.demand.ranks
    files = []
    for in_place in request.in_place if target.exports else ():
        stem = f"{name}-from-{format_size(window.min_bytes)}" if request.is_range else name
        stem += "-inplace" if in_place else "-outofplace"
        gpus = lower(schedule, candidate.lanes, target, in_place, range(ranks))
        header = (
            f"synth-{stem}",
            name,
            ranks,
            schedule.chunks,
            candidate.lanes.channels,
            window.choice.protocol,
        )
        program = Program(*header, in_place, not in_place, window.min_bytes, window.max_bytes, gpus)
        scratch_bytes = window.max_bytes * max(gpu.scratch_chunks for gpu in gpus.values()) // schedule.chunks
        # A loader that scans a folder parses every file in it, so those files get one to themselves.
        folder = f"{target.name}/" if target.directory else ""
        files.append(Export(f"{folder}{stem}.xml", to_xml(program, target), scratch_bytes))
    return tuple(files)
