"""Finds the files in which an ONNX graph or an OpenVINO IR keeps its weights, with no runtime."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

READ_BYTES = 1024**2

_MAX_ENTRY_BYTES = 33 * 1024
# A tensor names its file in field 13, `external_data`, as the pair ("location", name).
_ENTRY_TAG = 13 << 3 | 2
_KEY = b"\x0a\x08location\x12"
_NETWORK = re.compile(rb"<net\s")
_HEAD_BYTES = 4096


def is_network(path: Path) -> bool:
    """Whether it is the .xml file of an IR, and not any other."""
    with suppress(OSError):
        if path.suffix.lower() == ".xml" and path.is_file():
            with path.open("rb") as file:
                return bool(_NETWORK.search(file.read(_HEAD_BYTES)))
    return False


def external_files(graph: Path) -> set[str]:
    """Names relative to the graph's folder."""
    if is_network(graph):
        return {graph.stem + (".BIN" if graph.suffix == ".XML" else ".bin")}
    if graph.suffix.lower() != ".onnx":
        return set()
    names, data = set[str](), b""
    # Not mapped: if the file were overwritten meanwhile, SIGBUS would end the process.
    with graph.open("rb") as file:
        while more := file.read(READ_BYTES):
            names.update(_locations(data := data[-_MAX_ENTRY_BYTES:] + more))
    return names


def _locations(data: bytes) -> Iterator[str]:
    """Of the entries that lie wholly in it."""
    at = 0
    while (at := data.find(_KEY, at + 1)) >= 0:
        after = at + len(_KEY)
        low, high = data[after : after + 2].ljust(2, b"\0")
        length = low if low < 0x80 else low & 0x7F | high << 7
        start = after + len(_varint(length))
        header = bytes([_ENTRY_TAG]) + _varint(start + length - at)
        if 0 < length <= len(data) - start and data[max(at - len(header), 0) : at] == header:
            yield data[start : start + length].decode(errors="replace")


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
