"""Reads `.cortexignore`, which names the files that are no part of a project."""

import json
import re
from pathlib import Path

from pathspec import GitIgnoreSpec

from cortex.lib.errors import SpecError
from cortex.lib.storage.local import translate_os_errors

IGNORE_FILE = ".cortexignore"
_MAX_BYTES = 1024**2


def read_ignore_file(folder: Path) -> GitIgnoreSpec:
    """Return the patterns in a folder's ignore file, if it has one. Raises StartError."""
    data, path = b"", folder / IGNORE_FILE
    if path.is_file():
        with translate_os_errors(path), path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise SpecError(f"{path} is over the limit of 1 MiB")
    try:
        return GitIgnoreSpec.from_lines(data.decode(json.detect_encoding(data)).splitlines())
    except UnicodeDecodeError:
        raise SpecError(f"{path}: this is not UTF-8; save the file as UTF-8") from None
    except (ValueError, re.error) as error:
        raise SpecError(f"{path}: {error}") from None
