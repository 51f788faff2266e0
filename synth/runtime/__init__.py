"""Runs plans on torch.distributed. It needs only torch and NumPy, and imports torch on first use.

Each layer imports only those below it: `backend`; `bench`; the communicators and `DeviceGroup`; `adaptive`
and `engines`; `executor`; `lowering` and `codec`. The `launcher` packs them all, with `synth.model`, into the
script beside a plan.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from synth.runtime.adaptive.settings import Adaptive as Adaptive
    from synth.runtime.backend.tally import stats as stats
    from synth.runtime.communicator import Communicator as Communicator
    from synth.runtime.communicator import allreduce_hook as allreduce_hook
    from synth.runtime.device_group import DeviceGroup as DeviceGroup
    from synth.runtime.errors import CommunicationError as CommunicationError
    from synth.runtime.workload_communicator import WorkloadCommunicator as WorkloadCommunicator

_MODULES = {
    "Adaptive": "adaptive.settings",
    "CommunicationError": "errors",
    "Communicator": "communicator",
    "DeviceGroup": "device_group",
    "WorkloadCommunicator": "workload_communicator",
    "allreduce_hook": "communicator",
    "stats": "backend.tally",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
