"""The engines that can run a plan. Nothing here needs torch.

To add one, subclass `synth.runtime.executor.engine.Engine`, and give it a row in `ENGINES`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from synth.model.errors import InputError, unknown
from synth.model.plan import Plan

if TYPE_CHECKING:
    from synth.runtime.executor.engine import Engine


@dataclass(frozen=True, kw_only=True)
class EngineKind:
    name: str
    load: Callable[[], "type[Engine]"]  # imports it
    target: str  # for which the backend solves its plans
    refusal: Callable[[Plan], str | None] = lambda plan: None  # why it cannot run a plan, if it cannot
    device_types: tuple[str, ...] = ("cpu", "cuda")


def _point_to_point() -> "type[Engine]":
    from synth.runtime.executor.engine import PointToPoint

    return PointToPoint


P2P = EngineKind(name="p2p", load=_point_to_point, target="plan")
ENGINES = {kind.name: kind for kind in (P2P,)}  # by preference


def engine_named(name: str) -> EngineKind:
    if not isinstance(name, str) or name not in ENGINES:
        raise unknown("engine", name, ENGINES)
    return ENGINES[name]


def engine_for(plan: Plan, device_type: str, name: str | None = None) -> EngineKind:
    """The engine of that name, or else the first that can run the plan. Raises `InputError` if none can."""
    for kind in ENGINES.values() if name is None else [engine_named(name)]:
        why = kind.refusal(plan) if device_type in kind.device_types else f"it takes no {device_type} tensors"
        if why is None:
            return kind
    raise InputError(f"the engine {kind.name} cannot run this plan: {why}")
