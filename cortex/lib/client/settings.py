"""The settings that runtimes take, as plain values. Importing this module loads no library."""

from collections.abc import Mapping
from enum import Enum
from typing import Literal

from msgspec import Struct

# What null means in an input, as in predictor.missing_values. A mapping has fills by input name.
MissingValues = Literal["auto", "refuse", "nan"] | Mapping[str, object]
Provider = tuple[str, Mapping[str, str]]  # an ONNX Runtime execution provider and its options
Extent = tuple[int, int]  # the least and the greatest size of an axis; -1 is no bound
Extents = tuple[Extent, ...]  # one for each axis of a tensor
LATEST = "latest"  # in place of a version: the highest that serves
AUTO = "auto"  # as an OpenVINO batch_size or shape: follow each request
MAX_TEXTS, MAX_TEXT_LENGTH, MAX_IMAGE_PIXELS = 2048, 100_000, 64_000_000  # defaults


class Task(Enum):
    """Says what a Hugging Face model does, by the Hub's name for that."""

    EMBEDDING = "feature-extraction"
    RERANKING = "text-ranking"
    CLASSIFICATION = "text-classification"
    ENTITIES = "token-classification"
    GENERATION = "text-generation"
    IMAGE_CLASSIFICATION = "image-classification"
    TRANSCRIPTION = "automatic-speech-recognition"


class RuntimeSettings(Struct, frozen=True, kw_only=True):
    """Holds the settings that apply to all the models of one API."""

    threads: int = 1  # for computing, in each process
    may_share_threads: bool = False  # true if no user code runs in this process
    runs_by_column: bool = False  # a job runs the model with no code, through `run_by_column`
    allow_pickle: bool = False
    providers: tuple[Provider, ...] = ()
    may_replace_openvino: bool = False  # with ONNX Runtime, where OpenVINO is not installed
    foreign_tf_serving: str | None = None  # the address of a TF Serving that we must not load into
    any_signature: bool = False  # callers name a TensorFlow signature, so none need be the default
    missing_values: MissingValues = "auto"
    folds_flat_lists: bool = False  # a flat list may fill an input of several axes
    null_input_is_absent: bool = False
    plain_tf_inputs: bool = False  # TensorFlow inputs keep their shapes, and allow no other keys
    flat_tf_outputs: bool = False  # the TensorFlow client returns flat lists
    is_int8: bool = False  # predictor.precision
    # These are as under `limits`.
    max_texts: int = MAX_TEXTS
    max_text_length: int = MAX_TEXT_LENGTH
    max_image_pixels: int = MAX_IMAGE_PIXELS
    timeout: float | None = None


class OpenVinoSpec(Struct, frozen=True):
    """Holds one model's settings for OpenVINO.

    `shape` and `layout` are pairs that start with a tensor's name. "" names a model's only input.
    """

    batch_size: Extent | str | None = None  # the only string is AUTO, here and in `shape`
    shape: tuple[tuple[str, Extents | str], ...] = ()
    layout: tuple[tuple[str, tuple[str, str]], ...] = ()  # the caller's layout, then the model's
    nireq: int | None = None  # the most runs at a time
    target_device: str = "CPU"
    plugin_config: str = "{}"  # JSON text, because it may be nested and must be hashable
