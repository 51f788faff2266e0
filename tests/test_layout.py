"""Which package may import which."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ROOMS = {
    "synth/model": "model",
    "synth/check": "check",
    "synth/runtime": "runtime",
    "topologies": "topologies",
    "solvers": "solvers",
    "emit": "emit",
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(("folder", "room"), ROOMS.items())
def test_each_room_imports_only_itself_and_the_model(folder, room):
    names = {name for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert {name.split(".")[1] for name in names if name.startswith("synth.")} == {"model", room}
    if room != "solvers":
        assert not {name.split(".")[0] for name in names} & {"ortools", "igraph", "pulp"}
