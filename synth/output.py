"""The output folder. Only files that synth wrote are ever replaced."""

import logging
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from synth.model.errors import InputError
from synth.model.files import as_path, write_files

log = logging.getLogger(__name__)

_OURS = re.compile(rb'\{\s*"(format|name)": "synth-|<algo name="synth-|(#|<!--) Written by synth')


@dataclass(frozen=True)
class OutputFolder:
    path: Path

    @staticmethod
    def at(folder: Path | str | None, label: str) -> "OutputFolder":
        """The given folder, or a name under `./synth-out/` that is not taken."""
        if folder is not None:
            return OutputFolder(as_path(folder).absolute())
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[-80:]
        names = (Path("synth-out", stem + f"-{number}" * (number > 1)).absolute() for number in count(1))
        try:
            for path in names:
                if _claim(path):
                    break
        except OSError as error:
            raise InputError(f"cannot write in {path.parent}: {error.strerror}") from None
        return OutputFolder(path)

    def write(self, files: Mapping[str, str], superseded: str | None = None) -> None:
        """`superseded` matches files of an earlier run that a loader would otherwise pick up with the new."""
        contents = {self.path / name: text for name, text in files.items()}
        for path in contents:
            if _is_theirs(path):
                raise InputError(
                    f"{path} exists and synth did not write it: move it, or choose another --out"
                )
        write_files(contents)
        for path in sorted(self.path.glob(superseded)) if superseded else ():
            if path not in contents and not _is_theirs(path):
                path.unlink()

    def warn_of_others(self, pattern: str, written: Container[Path], consequence: str) -> None:
        for path in sorted(self.path.glob(pattern)):
            if path not in written:
                log.warning("%s is not from this run%s", path, consequence)


def _claim(path: Path) -> bool:
    """Make the folder, so that two runs at once cannot both choose it."""
    path.parent.mkdir(exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def _is_theirs(path: Path) -> bool:
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            return True
        with path.open("rb") as file:
            return not _OURS.match(file.read(64))
    except PermissionError:
        return True
    except (OSError, ValueError):
        return False  # absent, or a path that `write_files` will report
