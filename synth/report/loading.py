"""The environment variables with which a runtime loads exported files."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from synth.model.errors import InputError
from synth.model.targets import Target
from synth.model.topology import LinkKind, Topology


def environment(
    target: Target, topology: Topology, files: Sequence[Path], protocols: set[str]
) -> dict[str, str]:
    if not files or target.one_sided:
        return {}
    if target.directory:
        variables = {"MSCCL_ALGO_DIR": str(files[0].parent)}
    elif ":" in str(files[0]):
        raise InputError(
            f"{target.name} splits its list of files at ':', which {files[0]} holds: choose another --out"
        )
    else:
        variables = {"MSCCL_XML_FILES": ":".join(map(str, files)), "NCCL_ALGO": "MSCCL,RING,TREE"}
        if "LL128" in protocols:
            variables["NCCL_PROTO"] = "Simple,LL,LL128"
    if target.name == "rccl":
        variables["RCCL_MSCCL_FORCE_ENABLE"] = "1"
    if any(link.kind is LinkKind.NETWORK for link in topology.links):
        # With PXN a sender borrows the NIC on the receiver's rail, which the schedule gave other work.
        variables["NCCL_PXN_DISABLE"] = "1"
    return variables


def mscclpp_lines(file: Path, in_place: bool, ranks: int, size_bytes: int) -> list[str]:
    """No variable loads a plan: a program names it."""
    driver = f"python3 python/test/executor_test.py -path {shlex.quote(str(file))} --size {size_bytes}"
    return [
        "Pass ExecutionPlan(path, rank) to Executor.execute. To check and time one in MSCCL++'s source tree:",
        f"mpirun -np {ranks} {driver}{' --in_place' * in_place}",
    ]


def shell_lines(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
