"""Which of a model folder's files make up each version. Decided from names alone."""

import re
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from cortex.lib.errors import ModelError
from cortex.lib.wording import listing, quote

SAVED_MODEL = "saved_model.pb"
MLMODEL = "MLmodel"
MAPPING = "mapping_config.json"
_NUMBER = re.compile(r"[0-9]{1,19}")
_PICKLE = re.compile(r"(?is).+\.(joblib|pkl|pickle)(\.(gz|bz2|xz|z))?")
_NOTES = re.compile(r"(?i)(readme|licen[cs]e|notice|changelog)(\..*)?|examples\.jsonl")


class Layout(Struct, frozen=True):
    version: str
    prefix: str  # of the version's files: "", or a folder and "/"


def _visible(names: Collection[str]) -> list[str]:
    return [name for name in names if not any(part[0] == "." for part in name.split("/"))]


def is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def is_pickle(name: str) -> bool:
    return _PICKLE.fullmatch(name) is not None


def networks(names: Collection[str]) -> list[str]:
    """The .xml files that have a .bin file of the same name, as an OpenVINO IR has."""
    stems = {name[:-4] for name in names if name.lower().endswith(".bin")}
    return sorted(x for x in _visible(names) if x.lower().endswith(".xml") and x[:-4] in stems)


def mapping_file(names: Collection[str]) -> str | None:
    return next((name for name in names if name.lower() == MAPPING), None)


def holds_a_model(folder: Path, depth: int = 2) -> bool:
    """Of a kind that a file's name shows, so many folders down at most."""
    names = ("*.[oO][nN][nN][xX]", SAVED_MODEL, MLMODEL)
    return any(any(folder.glob("*/" * down + name)) for name in names for down in range(depth + 1))


def _top_folders(names: Collection[str]) -> set[str]:
    return {name.partition("/")[0] for name in names if "/" in name}


def numbered_folders(names: Collection[str]) -> list[str]:
    """The top folders that are named like versions."""
    return list(filter(_NUMBER.fullmatch, _top_folders(names)))


def find_versions(
    names: Collection[str], *, wrapped: bool = False, tensorflow: bool = False
) -> list[Layout]:
    """The numbered folders, the lowest first; or else everything as version 1.

    `wrapped` looks inside the lone top folder that archives often have. Raises ModelError.
    """
    names = _visible(names)
    folders = _top_folders(names)
    files = [name for name in names if "/" not in name]
    numbers = numbered_folders(names)
    if wrapped and len(folders) == 1 and not files and not numbers:
        wrapper = folders.pop() + "/"
        inside = [name.removeprefix(wrapper) for name in names]
        found = find_versions(inside, wrapped=True, tensorflow=tensorflow)
        return [Layout(inner.version, wrapper + inner.prefix) for inner in found]
    if MLMODEL in files:
        model_is_on_top = True
    elif any(map(is_onnx, names)):
        model_is_on_top = any(map(is_onnx, files))
    elif tensorflow:
        model_is_on_top = SAVED_MODEL in files or bool(networks(files))
    else:
        model_is_on_top = not all(map(_NOTES.fullmatch, files))
    if model_is_on_top or not numbers:
        return [Layout("1", "")]
    by_number: dict[int, str] = {}
    for folder in sorted(numbers):
        if (other := by_number.setdefault(int(folder), folder)) != folder:
            raise ModelError(
                f"the folders {quote(other)} and {quote(folder)} are both version {int(folder)}; "
                "remove or rename one"
            )
    return [Layout(str(number), by_number[number] + "/") for number in sorted(by_number)]


def onnx_file(names: Collection[str], wanted: str | None, source: str) -> str | None:
    """The version's graph: the one that `models.file` names, or the only one."""
    return _chosen(names, sorted(filter(is_onnx, _visible(names))), wanted, source, "ONNX")


def openvino_file(names: Collection[str], wanted: str | None, source: str) -> str | None:
    """The same, of what OpenVINO reads. An IR beats the ONNX graph that it was made from."""
    graphs = networks(names) or list(filter(is_onnx, _visible(names)))
    graphs = graphs or [name for name in _visible(names) if name.lower().endswith(".xml")]
    return _chosen(names, sorted(graphs), wanted, source, "OpenVINO")


def pickle_file(names: Collection[str], wanted: str | None, source: str) -> str | None:
    return _chosen(names, sorted(filter(is_pickle, _visible(names))), wanted, source, "pickled")


def _chosen(
    names: Collection[str], candidates: list[str], wanted: str | None, source: str, kind: str
) -> str | None:
    if wanted is not None:
        if wanted in names:
            return wanted
        matches = [name for name in candidates if name.endswith("/" + wanted)]
        if not matches:
            raise ModelError(
                f"{source} has no file {quote(wanted)} (predictor.models.file); "
                f"its {kind} files: {listing(candidates)}"
            )
        candidates = matches
    if len(candidates) > 1:
        raise ModelError(
            f"{source} holds several models: {listing(candidates)}; "
            "choose one with predictor.models.file"
        )
    return candidates[0] if candidates else None
