"""The one value that says what to serve. Every path in it is absolute or a URL."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from cortex.lib.spec.dialect import Dialect

PredictorType = Literal["python", "onnx"]
MissingValues = Literal["refuse", "nan"] | Mapping[str, object]
Provider = tuple[str, Mapping[str, str]]


class ModelSpec(Struct, frozen=True):
    path: str
    file: str | None


class CodeSpec(Struct, frozen=True):
    project: str  # a folder, or an archive of one
    path: str  # relative to the project, like python_path
    python_path: str | None
    class_name: str | None


class PredictorSpec(Struct, frozen=True):
    type: PredictorType | None  # None: the model's files decide
    code: CodeSpec | None  # None: a bare model
    model: ModelSpec | None
    config: Mapping[object, object]
    env: Mapping[str, str]
    threads: int
    compute_threads: int | None
    providers: tuple[Provider, ...]
    missing_values: MissingValues


class TrackerSpec(Struct, frozen=True):
    model_type: Literal["classification", "regression"]
    key: str | None
    max_classes: int


class Limits(Struct, frozen=True):
    max_body_size: int
    timeout: float | None


class ApiSpec(Struct, frozen=True):
    name: str
    id: str
    app_name: str | None
    dialect: Dialect
    predictor: PredictorSpec
    tracker: TrackerSpec | None
    metadata_root: str | None
    endpoint: str | None
    port: int
    limits: Limits
    cors_origins: tuple[str, ...]
    debug: bool
    log_level: str
    ignored_keys: tuple[str, ...]
