"""Builds small ONNX models and archives, as bytes."""

import io
import tarfile
import textwrap
import zipfile

import numpy as np
import onnx
from onnx import helper, numpy_helper


def tensor(name, dtype="float32", shape=None):
    """Return the declaration of an input or output."""
    element = dtype if isinstance(dtype, int) else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def graph(nodes, inputs, outputs, **constants):
    """Return a model made of these nodes. Keyword arguments are its weights."""
    weights = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    built = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(built, ir_version=10, opset_imports=opsets).SerializeToString()


def identity(dtype="float32", shape=None):
    """Return a model that computes y = x."""
    node = helper.make_node("Identity", ["x"], ["y"])
    return graph([node], [tensor("x", dtype, shape)], [tensor("y", dtype, shape)])


def echo(*inputs):
    """Return a model that gives each input back, as `<name>_out`."""
    nodes = [helper.make_node("Identity", [each.name], [each.name + "_out"]) for each in inputs]
    outputs = [helper.make_value_info(each.name + "_out", each.type) for each in inputs]
    return graph(nodes, inputs, outputs)


def times(factor):
    """Return a model that computes y = x * factor."""
    node = helper.make_node("Mul", ["x", "k"], ["y"])
    return graph([node], [tensor("x", shape=["N"])], [tensor("y")], k=np.float32([factor]))


def with_external_weights(factor, location="weights.bin"):
    """Return the files of `times(factor)`, with its weight in a second file."""
    model = onnx.load_from_string(times(factor))
    weight = model.graph.initializer[0]
    data = weight.raw_data
    onnx.external_data_helper.set_external_data(weight, location)
    weight.ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), location: data}


def _bytes(content):
    return content if isinstance(content, bytes) else textwrap.dedent(content).encode()


def write_files(folder, files):
    """Write files by their relative names, with texts dedented. Return the folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(_bytes(content))
    return folder


def read_files(folder):
    """Return every file under a folder, by its relative name."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, _bytes(content))
    return buffer.getvalue()


def tarred(files, compression="gz", links=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(_bytes(content))
            archive.addfile(member, io.BytesIO(_bytes(content)))
    return buffer.getvalue()
