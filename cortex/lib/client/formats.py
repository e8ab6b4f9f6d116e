"""Tells from its first bytes what a file seems to be. It never loads one."""

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

START_BYTES = 4096
_END_BYTES = 256
_IN_A_PREDICTOR = "or load it in a PythonPredictor"
_SCORE_IT = "serve a model, and score data with `cortex job`"
_SAVE_XGBOOST = 'save the model with save_model("model.ubj")'


class Format(Struct, frozen=True):
    """Describes one kind of file, and what to do with one that is given as a model."""

    start: bytes  # a pattern for its first bytes
    title: str
    advice: str = ""  # by default, to give the file its suffix
    suffix: str | None = None  # with which a runtime loads it
    end: bytes = b""  # a pattern for the last bytes of a whole file

    def is_loaded_as(self, name: str) -> bool:
        """Return whether a runtime loads a file of this format that has this name."""
        return self.suffix is not None and name.lower().endswith(self.suffix)

    def explain(self, name: str) -> str:
        """Return a sentence that says what the file seems to be, and what to do."""
        advice = self.advice or f"rename it to end in {self.suffix}"
        return f"{name} seems to be {self.title}; {advice}"


LFS_POINTER = Format(rb"version https://git-lfs", "a Git LFS pointer", "fetch it: `git lfs pull`")
# A spec may look like any of these three.
EMPTY = Format(rb"\s*\Z", "empty", "save or copy it again")
JSON = Format(
    rb'\s*(\[|\{\s*["}])', "JSON that is neither a model nor a spec", "name the model's own file"
)
CSV = Format(rb"[^\n\0,;\t]*([,;\t])[^\n\0]*\n[^\n\0]*\1", "a CSV file", _SCORE_IT)

# The first row that matches wins.
_TABLE = (
    Format(
        rb'\s*\{\s*"learner"\s*:\s*\{\s*"generic_param"',
        "the settings of an XGBoost model, without its trees",
        _SAVE_XGBOOST,
    ),
    Format(
        rb'\s*\{\s*("version"\s*:[\[\]\d,\s]+)?"learner"\s*:\s*\{',
        "an XGBoost model in JSON",
        suffix=".json",
        end=rb"\}\s*\Z",
    ),
    Format(
        rb"\{L\0{7}\x07learner\{",
        "an XGBoost model in UBJSON",
        suffix=".ubj",
        end=rb"version\[.*\}\Z",
    ),
    Format(
        rb"tree\r?\nversion=v\d",
        "a LightGBM model",
        suffix=".txt",
        end=rb"(end of (parameters|parser)|pandas_categorical:(null|\[\])|\]\])\s*\Z",
    ),
    Format(
        rb'booster\[0\]:|0:(\[.*\] yes=\d|leaf=)|\s*\[\s*\{\s*"nodeid"',
        "a dump of XGBoost's trees, which XGBoost cannot load",
        _SAVE_XGBOOST,
    ),
    Format(
        rb"binf|.{136}[\x01-\x20]\0{7}(reg|binary|multi|rank|count|survival):",
        "an XGBoost model in the old binary format",
        f"load it in XGBoost 3.0 or older, and {_SAVE_XGBOOST}",
    ),
    Format(
        rb'\s*\{\s*"name"\s*:\s*"tree",\s*"version"\s*:\s*"v\d',
        "the result of LightGBM's dump_model, which LightGBM cannot load",
        'save the booster with save_model("model.txt")',
    ),
    Format(
        rb'CBM1|\s*\{\s*"(ctr_data|features_info)"',
        "a CatBoost model",
        f"log it with MLflow, {_IN_A_PREDICTOR}",
    ),
    Format(
        rb"PK\x03\x04.{26}[^\0]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF",
        "a PyTorch file",
        f"export the model to ONNX, {_IN_A_PREDICTOR}",
    ),
    Format(
        rb"\x89HDF\r\n|PK\x03\x04.{26}metadata\.json",
        "a Keras model or another HDF5 file",
        f'write a SavedModel with Keras\'s model.export("folder"), {_IN_A_PREDICTOR}',
    ),
    Format(
        rb'.{4}\0{4}\{\s*"',
        "weights in the safetensors format",
        f"serve the folder that has it and its config.json, {_IN_A_PREDICTOR}",
    ),
    Format(
        rb"\x80[\x02-\x05]",
        "a pickle",
        f"if you trust it, rename it to end in .pkl and pass --allow-pickle, {_IN_A_PREDICTOR}",
        suffix=".pkl",
    ),
    Format(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX graph", suffix=".onnx"),
    Format(rb"PAR1", "a Parquet file", _SCORE_IT),
    Format(
        rb'\s*\{\s*"(cells|nbformat)"\s*:',
        "a notebook",
        "run it, and serve the model that it saves",
    ),
    Format(
        rb"(?i)\s*<(!doctype html|html)",
        "a web page, such as an error or a login form",
        "download the model again, from a link to the file itself",
    ),
    *(LFS_POINTER, EMPTY, JSON, CSV),
)


def format_of(start: bytes) -> Format | None:
    """Return the format of a file that starts with these bytes, or None if it is not known."""
    start = start.removeprefix(b"\xef\xbb\xbf")  # the mark that Windows puts before UTF-8
    return next((each for each in _TABLE if re.match(each.start, start, re.DOTALL)), None)


def read_format(path: Path) -> Format | None:
    """Return a local file's format, or None if it is not known or the file cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return format_of(file.read(START_BYTES))
    return None


def is_cut_short(path: Path) -> bool:
    """Return whether a local file lacks the end that its format has."""
    if (found := read_format(path)) is None:
        return False
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, 0))
        return not re.search(found.end, file.read(), re.DOTALL)
