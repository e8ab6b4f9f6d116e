"""The request that a project's `examples.jsonl` offers to newcomers."""

import json
from pathlib import Path

from cortex.lib.errors import InputError, SpecError
from cortex.lib.storage.local import explained
from cortex.lib.tensor.json_reader import read_json

MAX_EXAMPLE_BYTES = 4096
_SEARCHED_BYTES = 1024**2


def first_example(folder: Path) -> object | None:
    """The `request` of the first small line that has one, if there is such a file."""
    path = folder / "examples.jsonl"
    if not path.is_file():
        return None
    with explained(path), path.open("rb") as file:
        head = file.read(_SEARCHED_BYTES)
    lines = head.decode(json.detect_encoding(head), "replace").replace("\r\n", "\n")
    whole = lines.replace("\r", "\n").split("\n")[: -1 if len(head) == _SEARCHED_BYTES else None]
    for number, line in enumerate(whole, 1):
        if line.strip() and len(line) <= MAX_EXAMPLE_BYTES:
            try:
                example = read_json(line.encode())
            except InputError as error:
                raise SpecError(f"{path}:{number}: {error}; write one example a line") from None
            if isinstance(example, dict) and "request" in example:
                return example["request"]  # type: ignore[no-any-return]
    return None
