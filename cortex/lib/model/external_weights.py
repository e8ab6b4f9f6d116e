"""Finds the files in which an ONNX graph or an OpenVINO IR keeps its weights, with no runtime."""

import mmap
import re
from contextlib import suppress
from pathlib import Path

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
    if graph.suffix.lower() != ".onnx" or not graph.stat().st_size:
        return set()
    names = set()
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        at = 0
        while (at := data.find(_KEY, at + 1)) >= 0:
            after = at + len(_KEY)
            low, high = data[after : after + 2].ljust(2, b"\0")
            length = low if low < 0x80 else low & 0x7F | high << 7
            start = after + len(_varint(length))
            header = bytes([_ENTRY_TAG]) + _varint(start + length - at)
            if length and data[max(at - len(header), 0) : at] == header:
                names.add(data[start : start + length].decode(errors="replace"))
    return names


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )
