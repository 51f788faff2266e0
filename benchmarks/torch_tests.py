"""Runs PyTorch's own tests of collectives, which its wheel ships, on the backend with plans forced.

It needs `pip install expecttest`. Arguments select tests by parts of their names. A test that fails is run
again on plain gloo, and counts against the backend only if it passes there. One assertion is switched off:
that the profiler shows each call as one of gloo's collectives, which a planned call is not.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
import unittest
from collections import Counter
from datetime import timedelta
from pathlib import Path

RANKS, MANY_RANKS, TIMEOUT_S = 3, 8, 90  # some tests ask for many
WANTED = re.compile(
    r"test_(all_|reduce|broadcast|gather|scatter|send|isend|irecv|batch_isend|barrier|sparse|coalescing|new_sub"
    r"|monitored|get_|destroy|DistributedDataParallelCPU)(?!.*(cuda|nccl|gpu))"
)


def run_rank(suite: type, name: str, rank: int, folder: Path, intercepted: bool) -> None:
    """What torch's own runner does, in a forked process, since a fresh one takes seconds to start."""
    import torch.distributed as dist

    from synth.runtime import stats
    from synth.runtime.backend.creation import intercept

    if intercepted:
        intercept()
    case = suite(name)
    case.rank, case.file_name = rank, str(folder / "store")
    timeout = timedelta(seconds=5 if "timeout" in name else TIMEOUT_S)
    dist.init_process_group("gloo", case.init_method, timeout, int(case.world_size), rank)
    try:
        case._barrier()
        getattr(suite, name)(case)
        case._barrier()
    except unittest.SkipTest:
        (folder / "skipped").touch()
    if stats()["planned"]:
        (folder / "planned").touch()
    if dist.is_initialized():
        dist.destroy_process_group()


def outcome(suite: type, name: str, intercepted: bool, size: int = RANKS) -> str:
    from torch.testing._internal.common_distributed import TEST_SKIPS

    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        os.environ.update(TEMP_DIR=path, WORLD_SIZE=str(size))
        for part in ("barrier", "test_dir", "init_dir"):
            (folder / part).mkdir()
        context, deadline = multiprocessing.get_context("fork"), time.monotonic() + TIMEOUT_S
        ranks = [
            context.Process(target=run_rank, args=(suite, name, k, folder, intercepted)) for k in range(size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
            rank.kill()
        statuses = {rank.exitcode for rank in ranks}
        if size < MANY_RANKS and TEST_SKIPS["small_worldsize"].exit_code in statuses:
            return outcome(suite, name, intercepted, MANY_RANKS)
        if (folder / "skipped").exists() or statuses & {skip.exit_code for skip in TEST_SKIPS.values()}:
            return "skipped by torch"
        if statuses != {0}:
            return "failed"
        return "passed, with planned calls" if (folder / "planned").exists() else "passed, all on stock"


def main(parts: list[str]) -> int:
    with tempfile.TemporaryDirectory() as plans:
        os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), SYNTH_MODE="force", OMP_NUM_THREADS="1")
        os.environ.setdefault("SYNTH_PLANS", plans)
        from torch.testing._internal.distributed import distributed_test as tests

        from synth.runtime.bench.processes import loopback_environment

        os.environ.update(loopback_environment())
        tests.PROFILING_SUPPORTED_BACKENDS.clear()
        suite = type("Suite", (tests.TestDistBackend, tests.DistributedTest._DistTestBase), {})
        counts = Counter[str]()
        for name in filter(WANTED.match, dir(suite)):
            if not parts or any(part in name for part in parts):
                skipped = getattr(getattr(suite, name), "__unittest_skip__", False)
                found = "skipped by torch" if skipped else outcome(suite, name, True)
                if found == "failed" and outcome(suite, name, False) == "failed":
                    found = "failed on plain gloo too"
                counts[found] += 1
                print(f"{name}: {found}", flush=True)
    print(*(f"{count} {found}" for found, count in counts.most_common()), sep="\n")
    return int("failed" in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
