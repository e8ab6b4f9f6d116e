"""Finds the models in a folder, and which of its files make up each version of a model."""

import re
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from cortex.lib.client.files import MLMODEL, visible
from cortex.lib.client.runtimes import DEFAULT_RUNTIME, RUNTIMES, Runtime
from cortex.lib.errors import ModelError
from cortex.lib.wording import quote

_NUMBER = re.compile(r"[0-9]{1,19}")
_NOTES = re.compile(
    r"(?i)(readme|licen[cs]e|notice|changelog)(\..*)?|examples\.jsonl|reference\.(csv|parquet|jsonl)"
)


class VersionFolder(Struct, frozen=True):
    """Says where the files of one version lie."""

    version: str
    prefix: str  # "", or a folder and "/"


def find_versions(
    names: Collection[str], *, wrapped: bool = False, for_runtime: bool = False
) -> list[VersionFolder]:
    """Return the numbered folders, lowest first, or else the whole folder as version 1.

    `wrapped` looks inside the single top folder that archives often have. `for_runtime` says that a
    runtime loads the model, and not the user's code. Raises ModelError.
    """
    names = visible(names)
    folders = _top_folders(names)
    top_files = [name for name in names if "/" not in name]
    numbers = numbered_folders(names)
    if wrapped and len(folders) == 1 and not top_files and not numbers:
        wrapper = folders.pop() + "/"
        inside = [name.removeprefix(wrapper) for name in names]
        found = find_versions(inside, wrapped=True, for_runtime=for_runtime)
        return [VersionFolder(inner.version, wrapper + inner.prefix) for inner in found]
    if not numbers or _is_model_on_top(names, top_files, for_runtime):
        return [VersionFolder("1", "")]
    by_number: dict[int, str] = {}
    for folder in sorted(numbers):
        if (other := by_number.setdefault(int(folder), folder)) != folder:
            raise ModelError(
                f"the folders {quote(other)} and {quote(folder)} are both version {int(folder)}; "
                "remove or rename one"
            )
    return [VersionFolder(str(number), by_number[number] + "/") for number in sorted(by_number)]


def numbered_folders(names: Collection[str]) -> list[str]:
    """Return the top folders that are named like versions."""
    return list(filter(_NUMBER.fullmatch, _top_folders(names)))


def model_suffixes() -> tuple[str, ...]:
    """Return the suffixes, in lower case, that show a file to be for some runtime."""
    by_name = (each for each in RUNTIMES.values() if not each.is_found_by_content)
    return tuple(suffix for runtime in by_name for suffix in runtime.suffixes)


def strip_model_suffix(name: str) -> str:
    """Return a file's name without the suffix that shows it to be a model."""
    suffixes = (x for each in RUNTIMES.values() if each.has_suffix(name) for x in each.suffixes)
    return next((name[: -len(x)] for x in suffixes if name.lower().endswith(x)), name)


def is_pickle(name: str) -> bool:
    """Return whether a file's name shows that loading it would run code."""
    return any(runtime.is_pickle and runtime.has_suffix(name) for runtime in RUNTIMES.values())


def is_model_by_content(path: Path) -> bool:
    """Return whether a local file is a model of a kind that only its content can show."""
    return any(x.is_found_by_content and x.is_model_file(path) for x in RUNTIMES.values())


def holds_a_model(folder: Path, depth: int = 2) -> bool:
    """Return whether a local folder has a file, `depth` folders down at most, that must be a model.

    Such a folder is a model even if another server's configuration lies in it.
    """
    runtimes = [each for each in RUNTIMES.values() if each.has_distinctive_files]
    return _has_model_file(folder, depth, runtimes)


def may_hold_a_model(folder: Path) -> bool:
    """Return whether a local folder has a file that some runtime could load."""
    has_code = any(folder.glob("*.py"))  # beside code, a pickle may be any data
    return _has_model_file(
        folder, 2, [x for x in RUNTIMES.values() if not (x.is_pickle and has_code)]
    )


def _top_folders(names: Collection[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def _is_model_on_top(names: list[str], top_files: list[str], for_runtime: bool) -> bool:
    """Return whether the top folder is the model, so that numbered folders are parts of it."""
    if MLMODEL in top_files:
        return True
    if DEFAULT_RUNTIME.detect(names):
        return DEFAULT_RUNTIME.detect(top_files)
    if for_runtime:  # A pickle beside numbered folders is taken for data.
        return any(each.detect(top_files) for each in RUNTIMES.values() if not each.is_pickle)
    return not all(map(_NOTES.fullmatch, top_files))


def _has_model_file(folder: Path, depth: int, runtimes: list[Runtime]) -> bool:
    return any(
        path.name == MLMODEL or any(runtime.is_model_file(path) for runtime in runtimes)
        for level in range(depth + 1)
        for path in folder.glob("*/" * level + "*")
    )
