"""NICs as a runtime's environment variables name them."""

import re


def local_name(name: str) -> str:
    """`n3.mlx5_0` is `mlx5_0` on its host."""
    return name.rpartition(".")[2]


def stands_for_a_device(name: str) -> bool:
    """Whether the name is an RDMA device's, such as `mlx5_0`, and not a label such as `nic0`."""
    return bool(
        re.fullmatch(r"[a-z][a-z0-9]*(_[a-z]+)?_\d+|(rdmap|ibp|rocep)\w+", name)
    ) and not name.startswith("nic")
