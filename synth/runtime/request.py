"""The arguments of one rank's call, checked against the plan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from synth.model.errors import InputError, quote
from synth.runtime.catalog import RankPlan, describe
from synth.runtime.lowering import buffer_parts, reduces
from synth.runtime.reductions import OpLike, Reduction, reduction_for
from synth.runtime.steps import Program

Operand: TypeAlias = torch.Tensor | Sequence[torch.Tensor] | None


@dataclass(frozen=True, eq=False)
class Request:
    """Each side is one tensor, one tensor per part, or nothing if the rank has no such buffer."""

    plan: RankPlan
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    part_elements: int
    dtype: torch.dtype
    device: torch.device
    reduction: Reduction | None

    @staticmethod
    def of(plan: RankPlan, output: Operand, input: Operand, op: OpLike) -> "Request":
        input_parts, output_parts = buffer_parts(plan.demand, plan.rank)
        place = f"{plan.demand.collective.name} on rank {plan.rank}"
        inputs = _tensors(input, input_parts, f"the input of {place}")
        outputs = _tensors(output, output_parts, f"the output of {place}")
        first, *others = inputs + outputs
        if any(other.dtype != first.dtype or other.device != first.device for other in others):
            raise InputError(f"the tensors of {place} must have one dtype and be on one device")
        if any(tensor.numel() and 0 in _strides(tensor) for tensor in outputs):
            raise InputError(f"the output of {place} is an expanded view: clone it")
        given, taken = (sum(tensor.numel() for tensor in side) for side in (inputs, outputs))
        part_elements = given // input_parts if input_parts else taken // output_parts
        if taken != part_elements * output_parts:
            wanted = part_elements * output_parts
            raise InputError(f"the output of {place} has {taken} elements, and the input calls for {wanted}")
        reduction = reduction_for(op, first.dtype) if reduces(plan.demand) else None
        return Request(plan, inputs, outputs, part_elements, first.dtype, first.device, reduction)

    @property
    def program(self) -> Program:
        return self.plan.program(self.part_elements, self.dtype.itemsize)

    @property
    def signature(self) -> str:
        """What all ranks of a call have in common."""
        demand, operator = self.plan.demand, f" ({self.reduction.name})" if self.reduction else ""
        elements = self.part_elements * demand.parts
        return f"{describe(demand)}{operator} of {elements} x {self.dtype} on {self.device.type}"


def _tensors(operand: Operand, parts: int, what: str) -> list[torch.Tensor]:
    if not parts:
        return []
    listed = isinstance(operand, list | tuple)
    tensors = list(operand or ()) if listed else [operand]
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized:
            raise InputError(f"{what} must be a dense tensor, not {quote(tensor)}")
    dense: list[torch.Tensor] = tensors
    if listed and (len(dense) != parts or len({tensor.numel() for tensor in dense}) > 1):
        raise InputError(f"{what} must be one tensor, or a list of {parts} that are equally long")
    if not listed and dense[0].numel() % parts:
        raise InputError(f"{what} has {dense[0].numel()} elements, which {parts} ranks cannot share equally")
    return dense


def _strides(tensor: torch.Tensor) -> list[int]:
    return [stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1]
