"""Reading within a size limit, and writing without ever leaving half a result."""

import contextlib
import gzip
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from synth.model.errors import InputError, quote
from synth.model.units import format_size


def as_path(name: object) -> Path:
    """The user's name for a file or folder, with `~` expanded."""
    if not isinstance(name, str | os.PathLike) or "\0" in str(name):
        raise InputError(f"{quote(name)} is not a path")
    try:
        return Path(name).expanduser()
    except RuntimeError:
        raise InputError(f"there is no home folder for {quote(str(name))}") from None


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """The file's content, unpacked if its name ends in `.gz`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit_bytes
            data = b"" if too_large else file.read(limit_bytes + 1)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if too_large or len(data) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {format_size(limit_bytes)}")
    return data


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def parse_json(content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None


def write_files(contents: Mapping[Path, str]) -> None:
    """Write every file under a temporary name, then rename them all. On failure, remove what was made."""
    staged = {path: path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in contents}
    folders: list[Path] = []
    try:
        for path, temporary in staged.items():
            folders += [folder for folder in reversed(path.parents) if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            with temporary.open("w", encoding="utf-8", newline="\n") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, temporary in staged.items():
            temporary.replace(path)
        folders.clear()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for remove in [temporary.unlink for temporary in staged.values()] + [f.rmdir for f in folders[::-1]]:
            with contextlib.suppress(OSError):
                remove()
