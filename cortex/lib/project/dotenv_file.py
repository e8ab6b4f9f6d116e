"""A project's `.env`, read as the shell in Cortex did, but never run."""

import io
import json
import os
import re
from collections.abc import MutableMapping
from pathlib import Path

from cortex.lib.errors import SpecError
from cortex.lib.log import logger
from cortex.lib.storage.local import translate_os_errors

MAX_BYTES = 1024**2
MAX_VALUE = 100_000  # Linux starts no program that has a variable of 128 KiB

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_REFERENCE = re.compile(r"\\\$|\$(?:([A-Za-z_]\w*)|\{(\w+)(?::-([^{}]*))?\})")


def export_dotenv(path: Path, environ: MutableMapping[str, str]) -> None:
    """Its values beat those that are set already. None is ever logged."""
    if not path.is_file():  # a virtual environment may have the same name
        return
    from dotenv.parser import parse_stream

    with translate_os_errors(path), path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path} is over the limit of 1 MiB")
    encoding = json.detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    for line in parse_stream(io.StringIO(text, newline=None)):
        name, value, original = line.key, line.value, line.original.string
        if name is None and not line.error:
            continue
        blank_lines = original[: len(original) - len(original.lstrip())].count("\n")
        place = f"{path}:{line.original.line + blank_lines}"
        if value is not None and not re.match(r"[^=]*=\s*'", original):
            value = _expanded(value, environ)
        if name is None or value is None or not _NAME.fullmatch(name) or "\0" in value:
            logger.warning("%s: passed over, as it is not NAME=value", place)
        elif name.startswith("CORTEX_"):
            logger.warning("%s: passed over, as the prefix CORTEX_ is reserved", place)
        elif len(value) > MAX_VALUE:
            raise SpecError(f"{place}: the value is over {MAX_VALUE:,} characters")
        else:
            if re.search("[\udc80-\udcff]", original):
                logger.warning("%s: the value is not UTF-8, and is set as its bytes", place)
            environ[name] = os.fsdecode(value.encode(errors="surrogateescape"))  # in any locale


def _expanded(value: str, environ: MutableMapping[str, str]) -> str:
    """A name that is not set stays as it is: it may be part of a password."""
    length = 0

    def fill(match: re.Match[str]) -> str:
        nonlocal length
        if match[0] == "\\$" or length > MAX_VALUE:
            return "$"
        name, default = match[1] or match[2], match[3]
        text = environ.get(name, match[0]) if default is None else environ.get(name) or default
        length += len(text)
        return text

    return _REFERENCE.sub(fill, value)
