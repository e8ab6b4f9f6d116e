"""The one value that says what to serve. Every path in it is absolute or a URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from cortex.lib.spec.dialect import Dialect

PredictorType = Literal["python", "onnx"]
MissingValues = Literal["refuse", "nan"] | Mapping[str, object]
Provider = tuple[str, Mapping[str, str]]


@dataclass(frozen=True)
class ModelSpec:
    path: str
    file: str | None


@dataclass(frozen=True)
class CodeSpec:
    project: str  # a folder, or an archive of one
    path: str  # relative to the project, like python_path
    python_path: str | None
    class_name: str | None


@dataclass(frozen=True)
class PredictorSpec:
    type: PredictorType | None  # None: the model's files decide
    code: CodeSpec | None  # None: a bare model
    model: ModelSpec | None
    config: Mapping[object, object]
    env: Mapping[str, str]
    threads: int
    compute_threads: int | None
    providers: tuple[Provider, ...]
    missing_values: MissingValues


@dataclass(frozen=True)
class TrackerSpec:
    model_type: Literal["classification", "regression"]
    key: str | None
    max_classes: int


@dataclass(frozen=True)
class Limits:
    max_body_size: int
    timeout: float | None


@dataclass(frozen=True)
class ApiSpec:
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
