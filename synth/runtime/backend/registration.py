"""Makes the backend known to torch. This runs in every `import torch`, so it loads nothing else."""

from typing import Any

from synth.runtime.backend import NAME


def register() -> None:
    """The entry point. Calling it again does no harm."""
    import torch.distributed as dist

    if not dist.is_available() or NAME.upper() in dist.Backend._plugins:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    dist.Backend._plugins = _Plugins(dist.Backend._plugins)


class _Plugins(dict[str, Any]):
    """Once torch sees any plugin among the keys, it gives a group such as "cpu:gloo" no default backend."""

    def keys(self) -> Any:
        return {name: None for name in self if name != NAME.upper()}.keys()


def _create(options: Any, backend_options: Any) -> Any:
    import sys

    from synth.runtime.backend.creation import create_group

    # torch tells a backend neither what was asked for nor the `device_id`, and stock needs both.
    asked = sys._getframe(1).f_locals
    return create_group(options, backend_options, str(asked.get("backend", NAME)), asked.get("device_id"))
