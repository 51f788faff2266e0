"""Starts the script beside a plan on a Python that cannot import synth."""

import os
import shutil
import subprocess
import sys

import pytest

ABSENT = ("synth", "click", "igraph", "ortools", "yaml")


def python(*arguments, folder, absent=ABSENT, prefix=()):
    site = folder / "site"
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent!r}))\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path]), "OMP_NUM_THREADS": "1"}
    environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = (
        "0"  # an installed synth's entry point would still be found
    )
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)


def torchrun(ranks, *arguments, folder):
    """torchrun's store listens on every interface, so it gets a network that has only loopback."""
    pytest.importorskip("torch")
    private = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs iproute2 and unprivileged network namespaces")
    options = ["--master-addr", "127.0.0.1", "--nproc-per-node", ranks]
    return python("-m", "torch.distributed.run", *options, *arguments, folder=folder, prefix=private)
