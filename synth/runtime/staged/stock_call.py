"""The one stock call on all ranks, for the sizes at which a plan has nothing faster."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from synth.model.collective import Demand
from synth.runtime.staged.library import Launched, Library
from synth.runtime.staged.pipeline import Run, wait


class StockCall:
    """It is run as a `Pipeline` is."""

    def __init__(self, library: Library, demand: Demand, rank: int, part_elements: int) -> None:
        name, root, group, is_root = demand.collective.name, demand.root, library.group, rank == demand.root
        options = library.options(name, root)
        self._call: Callable[[torch.Tensor, torch.Tensor], Launched]
        self._in_place = not demand.collective.sharded
        self._loads = name != "broadcast" or is_root
        # gloo leaves partial sums in the tensors that it reduces, and the inputs must stay as they are.
        self.scratch_elements = part_elements if name == "reduce" and not is_root else 0

        def parts(row: torch.Tensor) -> list[Sequence[torch.Tensor]]:
            return [row.split(part_elements)] if is_root else []

        if self._in_place:
            on_whole = library.call(name, root)
            self._call = lambda output, input: on_whole(output)
        elif name == "alltoall":
            self._call = lambda output, input: group.alltoall_base(output, input, [], [], options)
        elif name == "gather":
            self._call = lambda output, input: group.gather(parts(output), [input], options)
        elif name == "scatter":
            self._call = lambda output, input: group.scatter([output], parts(input), options)
        else:
            self._call = library.call(name)

    def on(self, scratch: torch.Tensor) -> Run:
        return partial(self._run, scratch)

    def _run(self, scratch: torch.Tensor, source: torch.Tensor, target: torch.Tensor) -> None:
        target = scratch if self.scratch_elements else target
        if self._in_place and self._loads and source.data_ptr() != target.data_ptr():
            target.copy_(source)
        wait([self._call(target, source)])
