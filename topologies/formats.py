"""Telling a file's format from its content."""

from typing import Any

from synth.model.errors import InputError
from synth.model.topology import Topology
from synth.model.topology_document import topology_from_document
from synth.topologies.changes import derate
from synth.topologies.options import HOST_OPTIONS, LINK_OPTIONS, Options
from synth.topologies.yaml_text import parse_yaml


def read_dump(text: str, name: str, options: Options) -> Topology | None:
    return None


def parse_document(text: str) -> dict[str, Any]:
    document = parse_yaml(text)
    if not isinstance(document, dict):
        raise InputError("not a topology in any known format")
    return document


def is_short_form(document: dict[str, Any]) -> bool:
    return any(str(key).strip().lower() in ("node", "groups") for key in document)


def read_document(document: dict[str, Any], name: str, options: Options) -> tuple[Topology, Options]:
    return as_stated(topology_from_document(document, name), options), Options()


def as_stated(topology: Topology, options: Options) -> Topology:
    """A machine whose every rate is given, so that there is no hardware left for options to describe."""
    options.refuse((*HOST_OPTIONS, *LINK_OPTIONS), "this machine, whose links are all stated")
    return derate(topology) if options.effective else topology
