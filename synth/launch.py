"""`torchrun -m synth.launch train.py`: runs a program that asks for NCCL or gloo on synth's backend."""

import os
import runpy
import sys
from pathlib import Path

USAGE = "usage: torchrun [OPTIONS] -m synth.launch (PROGRAM.py | -m MODULE) [ARGUMENTS]"


def main(arguments: list[str]) -> int:
    """Run the program as Python would. It keeps its own exit status, and its own tracebacks."""
    as_module = arguments[:1] == ["-m"]
    words = arguments[as_module:]
    if not words or words[0].startswith("-"):
        asked = words[:1] in (["-h"], ["--help"])
        print(USAGE, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    if not as_module and not os.path.exists(words[0]):  # noqa: PTH110 - Path.exists raises on very long names
        print(f"error: there is no program {words[0]}", file=sys.stderr)
        return 2
    from synth.runtime.backend.creation import intercept
    from synth.runtime.backend.registration import register

    register()
    intercept()
    sys.argv = words
    if as_module:
        runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
