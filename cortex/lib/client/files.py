"""Describes the files of a model version, and reads what they say without loading a runtime."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from cortex.lib.client.formats import read_format
from cortex.lib.client.settings import OpenVinoSpec
from cortex.lib.document import Document
from cortex.lib.errors import ModelError, SpecError
from cortex.lib.protos.wire import field_header
from cortex.lib.storage.cache import Artifact
from cortex.lib.storage.stores import Stores
from cortex.lib.wording import listing, quote

MLMODEL = "MLmodel"  # the file that describes an MLflow model
SAVED_MODEL = "saved_model.pb"
READ_BYTES = 1024**2

# An ONNX tensor names its file in field 13, `external_data`, as the pair ("location", name).
_EXTERNAL_DATA = 13
_LOCATION_KEY = b"\x0a\x08location\x12"
_MAX_ENTRY_BYTES = 33 * 1024
_IR_ROOT = re.compile(rb"<net\s")
_IR_HEAD_BYTES = 4096


class ModelFiles(Struct, frozen=True):
    """Holds the files of one model version, and the settings that belong to its model."""

    names: tuple[str, ...]  # relative to `folder`
    folder: Path
    source: str  # the model's path in the configuration, for messages
    place: str  # where this version is stored, for messages
    file: str | None = None  # predictor.models.file
    signature_key: str | None = None
    openvino: OpenVinoSpec = OpenVinoSpec()
    read: Callable[[str, int], bytes] | None = None  # gets a file's start, if it is not on disk

    def lacks(self, expected: str, advice: str) -> ModelError:
        """Return the error for a version that does not have the file that is expected."""
        return ModelError(f"{self.place} has no {expected}, only {listing(self.names)}; {advice}")

    def several_models(self, names: Collection[str]) -> ModelError:
        """Return the error for a version in which each of these files could be the model."""
        return ModelError(
            f"{self.source} holds several models: {listing(names)}; "
            "choose one with predictor.models.file"
        )

    def explain_largest(self) -> str | None:
        """Return what the largest file seems to be and what to do, if it is on disk and known."""
        with suppress(OSError):
            name = max(self.names, key=lambda name: (self.folder / name).stat().st_size)
            found = read_format(self.folder / name)
            if found and not found.is_loaded_as(name):
                return found.explain(name)
        return None

    def read_settings_file(self, name: str, limit: int = READ_BYTES) -> bytes:
        """Return the content of a small file of settings. Raises ModelError."""
        try:
            if self.read:
                data = self.read(name, limit + 1)
            else:
                with (self.folder / name).open("rb") as file:
                    data = file.read(limit + 1)
        except OSError as error:
            raise ModelError(f"{self.place}: cannot read {name}: {error.strerror}") from None
        if len(data) > limit:
            problem = f"{name} is over {limit // 1024**2} MiB; is this the right file?"
            raise ModelError(f"{self.place}: {problem}")
        return data

    def mlflow_flavour(self, *wanted: str, is_required: bool) -> dict[str, Any] | None:
        """Return the settings of the first wanted flavour that the MLmodel file lists.

        Return None if there is no MLmodel file. If it lists no wanted flavour, raise ModelError
        if `is_required`, and otherwise return None.
        """
        if MLMODEL not in self.names:
            return None
        try:
            data = self.read_settings_file(MLMODEL)
            content = Document.parse(f"{self.place}: {MLMODEL}", data).value
        except SpecError as error:
            raise ModelError(str(error)) from None
        flavours = content.get("flavors") if isinstance(content, dict) else None
        flavours = flavours if isinstance(flavours, dict) else {}
        for name in wanted:
            if isinstance(flavours.get(name), dict):
                return dict(flavours[name])
        if not is_required:
            return None
        raise ModelError(
            f"{self.place} is an MLflow model with the flavours {listing(flavours)}; log it with "
            "mlflow.onnx or mlflow.tensorflow, or load it in a PythonPredictor with mlflow.pyfunc"
        )

    def mlflow_path(self, *parts: object) -> str:
        """Return the file at a path that the MLmodel file gives. It must be one of `names`."""
        # Anything but text is quoted, because a YAML alias may stand for a huge value.
        path = "/".join(part if isinstance(part, str) else quote(part) for part in parts)
        if (name := posixpath.normpath(path)) not in self.names:
            raise ModelError(f"{self.place} has no file {quote(name)}, which its {MLMODEL} names")
        return name


def reader_of(artifact: Artifact, stores: Stores) -> Callable[[str, int], bytes]:
    """Return a `ModelFiles.read` for files that are still in storage. It raises StorageError."""

    def read(name: str, count: int) -> bytes:
        entry = next(each for each in artifact.entries if each.name == name)
        stop = min(count, entry.size)
        return b"".join(stores.of(entry.url).read(entry, 0, stop)) if stop else b""

    return read


def visible(names: Collection[str]) -> list[str]:
    """Return the paths that are neither hidden nor inside a hidden folder."""
    return [name for name in names if not any(part[0] == "." for part in name.split("/"))]


def is_openvino_ir(path: Path) -> bool:
    """Return whether a local file is the .xml file of an OpenVINO model, and not other XML."""
    with suppress(OSError):
        if path.suffix.lower() == ".xml" and path.is_file():
            with path.open("rb") as file:
                return bool(_IR_ROOT.search(file.read(_IR_HEAD_BYTES)))
    return False


def external_files(graph: Path) -> set[str]:
    """Return the weight files of an ONNX or OpenVINO graph, relative to its folder."""
    if is_openvino_ir(graph):
        return {graph.stem + (".BIN" if graph.suffix == ".XML" else ".bin")}
    if graph.suffix.lower() != ".onnx":
        return set()
    names, data = set[str](), b""
    # The file is not mapped: if it were overwritten meanwhile, SIGBUS would end the process.
    with graph.open("rb") as file:
        while more := file.read(READ_BYTES):
            data = data[-_MAX_ENTRY_BYTES:] + more
            names.update(_locations(data))
    return names


def _locations(data: bytes) -> Iterator[str]:
    """Yield the file name in each `external_data` entry that lies wholly within the bytes."""
    at = 0
    while (at := data.find(_LOCATION_KEY, at + 1)) >= 0:
        after = at + len(_LOCATION_KEY)
        low, high = data[after : after + 2].ljust(2, b"\0")  # the name's length, as a varint
        length = low if low < 0x80 else low & 0x7F | high << 7
        start = after + (1 if length < 0x80 else 2)
        header = field_header(_EXTERNAL_DATA, start + length - at)
        if 0 < length <= len(data) - start and data[max(at - len(header), 0) : at] == header:
            yield data[start : start + length].decode(errors="replace")
