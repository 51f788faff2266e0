"""Time reading and bounding machines, and refusing hostile files.

python benchmarks/read_topologies.py [FILE[=GPU_MODEL]]...
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import synth
from synth.model.errors import SynthError
from synth.topologies import builtin_machines, load_topology

HOSTILE = {
    "XML entities": '<!DOCTYPE s [<!ENTITY e0 "x">'
    + "".join(f'<!ENTITY e{k + 1} "&e{k};&e{k};">' for k in range(40))
    + "]><system>&e40;</system>",
    "YAML aliases": "a0: &a0 [x]\n" + "".join(f"a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(40)),
    "Slurm host list": "SwitchName=s Nodes=n[1-999999999999]\n",
}


def time_machine(source: str, gpu_model: str | None) -> str:
    start = time.perf_counter()
    topology = load_topology(source, gpu_model=gpu_model)
    read = time.perf_counter()
    bound = synth.bound(topology, "allgather").algbw_GBps
    return f"{topology.gpus:5}{read - start:9.3f}{time.perf_counter() - read:9.3f}{bound:11.3f}"


def report(label: str, source: str, gpu_model: str | None = None) -> None:
    start = time.perf_counter()
    try:
        outcome = time_machine(source, gpu_model)
    except SynthError:
        outcome = f"{'':5}{time.perf_counter() - start:9.3f}  refused"
    print(f"{label:38}{outcome}")


def main(files: list[str]) -> None:
    logging.disable()
    time_machine("ring:3", None)  # the first call pays for the imports
    print(f"{'machine':38}{'GPUs':>5}{'read s':>9}{'bound s':>9}{'allgather':>11}")
    for entry in files or builtin_machines():
        source, _, gpu_model = entry.partition("=")
        report(Path(source).name, source, gpu_model or None)
    with tempfile.TemporaryDirectory() as folder:
        for label, text in HOSTILE.items():
            path = Path(folder, "hostile")
            path.write_text(text, encoding="utf-8")
            report(label, str(path))


if __name__ == "__main__":
    main(sys.argv[1:])
