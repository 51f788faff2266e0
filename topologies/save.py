"""Writing a topology in our flat form."""

import json
import os
from pathlib import Path

import yaml

from synth.model.errors import InputError
from synth.model.files import write_files
from synth.model.topology import Topology
from synth.model.topology_document import topology_to_document


def save_topology(topology: Topology, path: str | os.PathLike[str]) -> None:
    """Write JSON if the name ends in `.json`, and YAML otherwise. The file appears whole or not at all."""
    write_files({Path(path): topology_text(topology, Path(path))})


def topology_text(topology: Topology, path: Path) -> str:
    if not path.name or path.suffix.lower() == ".gz":
        raise InputError(f"cannot save the topology as '{path}': name a .yaml or .json file")
    document = topology_to_document(topology)
    if path.suffix.lower() == ".json":
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"
    return yaml.dump(
        document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120
    )


class _Dumper(yaml.SafeDumper):
    """Quotes all text that any version of YAML could take for a number."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        numeric = text.strip("+-.0123456789eE") == "" or text.lower() in (
            "yes",
            "no",
            "true",
            "false",
            "null",
        )
        return self.represent_scalar("tag:yaml.org,2002:str", text, "'" if numeric else None)


_Dumper.add_representer(str, _Dumper.represent_text)
