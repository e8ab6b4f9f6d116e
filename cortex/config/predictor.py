"""Completes the `predictor` section as it was written: its code, signature and TF Serving.

Every function here raises SpecError for a mistake.
"""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import Any

from msgspec.structs import asdict, replace

from cortex.config import plugins
from cortex.config.keys import MAX_RANK
from cortex.config.models import has_openvino_keys, resolve_models, resolve_url
from cortex.config.predictor_spec import (
    CodeSpec,
    Convention,
    Dependencies,
    FieldSpec,
    ModelsSpec,
    PredictorSpec,
    SignatureSpec,
    TfServingSpec,
    TlsSpec,
)
from cortex.config.selection import Selection
from cortex.config.spec import ApiSpec
from cortex.config.validation import normal_keys
from cortex.lib.client.runtimes import RUNTIMES
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.wording import listing, quote, suggest


def resolve_predictor(selection: Selection, class_name: str | None) -> PredictorSpec:
    """Return the finished `predictor`, except for its numbers of workers and threads."""
    given: Any = selection.entry.predictor  # several keys are still in their written types
    code, tf_serving = _resolve_code(selection, class_name), _resolve_tf_serving(selection)
    # An address that only the environment gives does not replace a model's path, unless the
    # file asks for TensorFlow.
    has_tf_serving = bool(tf_serving and (given.tf_serving or given.type == "tensorflow"))
    models = resolve_models(selection, has_tf_serving)
    _check_code_and_models(selection, code, models)
    _check_env(selection)

    kind, convention = "openvino" if has_openvino_keys(given) else given.type, None
    if kind in plugins.APPLY_SETTINGS:  # the code was written for another server
        if models:
            raise selection.error("predictor.models", f"type {kind} loads its own; remove it")
        kind, convention = "python", Convention(given.type)
    missing = given.missing_values
    if isinstance(missing, dict):
        missing = MappingProxyType(missing)
    providers = tuple(
        (name, MappingProxyType(options or {}))
        for item in given.providers
        for name, options in (item.items() if isinstance(item, dict) else [(item, None)])
    )
    return replace(
        selection.entry.predictor,
        type=kind or ("tensorflow" if given.tf_serving else None),
        convention=convention,
        code=code,
        models=models,
        tf_serving=tf_serving,
        config=MappingProxyType(given.config),
        env=MappingProxyType(given.env),
        providers=providers,
        missing_values=selection.entry.defaults.missing_values if missing is None else missing,
        signature=None
        if given.signature is None
        else _resolve_signature(selection, given.signature),
    )


def _check_code_and_models(
    selection: Selection, code: CodeSpec | None, models: ModelsSpec | None
) -> None:
    """Check that the API has the code and the models that its kind and type need."""
    entry, kind = selection.entry, selection.entry.predictor.type
    if entry.kind == "task" and (code is None or models):
        raise selection.error("predictor", 'a task has "path" (the Python file), and no models')
    if models is None and kind == "tensorflow":
        problem = 'type tensorflow needs "models: {path: ...}" or "tf_serving: {address: ...}"'
        raise selection.error("predictor", problem)
    if models is None and kind in RUNTIMES and kind != "python":
        raise selection.error("predictor", f'type {kind} needs "models: {{path: ...}}"')
    if code is None and (models is None or kind == "python"):
        raise selection.error("predictor", '"path" (the Python file) or a model is required')
    if code is None and models and not models.is_single and not entry.http.query_chooses_model:
        raise selection.error("predictor", 'several models need "path": code that chooses one')
    protocol = selection.environ.get("CORTEX_SERVING_PROTOCOL", "http").strip().lower()
    if protocol != "http" and not (protocol == "grpc" and code and code.protobuf_path):
        raise SpecError(
            'CORTEX_SERVING_PROTOCOL: expected "http", or "grpc" with predictor.protobuf_path'
        )
    if entry.predictor.protobuf_path and code is None:
        raise selection.error("predictor.protobuf_path", 'it needs "path" (the Python file)')


def _check_env(selection: Selection) -> None:
    for name, value in selection.entry.predictor.env.items():
        if name.startswith("CORTEX_"):
            raise selection.error("predictor.env", f"{quote(name)}: the prefix CORTEX_ is reserved")
        if not name or "=" in name or "\0" in name + value:
            raise selection.error("predictor.env", f"{quote(name)} cannot be set as a variable")


# Code


def _resolve_code(selection: Selection, class_name: str | None) -> CodeSpec | None:
    """Return where the predictor's code is, or None for a model with no code."""
    given, environ = selection.entry.predictor, selection.environ
    if given.path is None:
        return None
    if selection.entry.project_key:
        project = stored_url(selection, selection.entry.project_key)
    elif not urls.is_remote(selection.folder):
        project = selection.folder
    elif not (project := environ.get("CORTEX_PROJECT_DIR", "")):
        raise selection.error("predictor.path", 'a spec in S3 needs "project_key" to find its code')

    def inside(key: str, path: str) -> str:
        return path_in_project(selection, f"predictor.{key}", path)

    python_path = given.python_path and inside("python_path", given.python_path)
    protobuf_path = given.protobuf_path and inside("protobuf_path", given.protobuf_path)
    files = {
        tool: environ.get(f"CORTEX_DEPENDENCIES_{tool.upper()}")
        or inside(f"dependencies.{tool}", file)
        for tool, file in asdict(given.dependencies).items()
    }
    return CodeSpec(
        project=project,
        path=inside("path", given.path),
        python_path=environ.get("CORTEX_PYTHON_PATH", python_path),
        class_name=class_name or given.class_name,
        dependencies=Dependencies(**files),
        protobuf_path=protobuf_path and environ.get("CORTEX_PROTOBUF_FILE", protobuf_path),
    )


def path_in_project(selection: Selection, key: str, path: str) -> str:
    """Return a key's path in its plain form. It must be relative, and stay inside the project."""
    relative = PurePosixPath(os.path.normpath(path.replace("\\", "/")))
    if relative.is_absolute() or ".." in relative.parts:
        raise selection.error(key, f"expected a path inside the project, got {quote(path)}")
    return str(relative)


def stored_url(selection: Selection, key: str) -> str:
    """Return the URL of an S3 key that a stored spec gives, such as its `project_key`.

    A spec on disk is taken to be in a local copy of its bucket, unless CORTEX_BUCKET names one.
    """
    if urls.is_s3(selection.folder):
        root = urls.bucket_root(selection.folder)
    elif bucket := selection.environ.get("CORTEX_BUCKET"):
        root = f"s3://{bucket}"
    else:
        root = selection.folder.removesuffix("/" + os.path.dirname(selection.entry.key or ""))
    return urls.resolve(root, key)


# The signature

MAX_FIELDS = 1000
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_V2_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_TYPES = ("bool", *_INTEGERS, *_V2_FLOATS.values(), "string", "bytes")
_TYPE_KEYS = ("type", "dtype", "datatype")


def _resolve_signature(selection: Selection, given: Mapping[str, object]) -> SignatureSpec:
    keys = normal_keys(given)
    try:
        if selection.entry.predictor.path is None:
            raise ValueError('a model with no code has its own; this needs "path"')
        if not keys or not keys.keys() <= {"inputs", "outputs"}:
            raise ValueError(f'expected "inputs" and "outputs", got {listing(given)}')
        return SignatureSpec(
            *(_read_tensors(side, keys.get(side, {})) for side in ("inputs", "outputs"))
        )
    except ValueError as error:
        raise selection.error("predictor.signature", str(error)) from None


def _read_tensors(side: str, given: object) -> tuple[FieldSpec, ...]:
    """Read tensors from a mapping, as `GET /predict` shows them, or a list, as V2 does."""
    if isinstance(given, list):
        pairs = [(normal_keys(each).get("name"), each) for each in given]
    elif isinstance(given, dict):
        pairs = list(given.items())
    else:
        raise ValueError(f"{side}: expected {{x: {{type: float32, shape: [-1, 4]}}}}")
    names = [name for name, _ in pairs]
    if len(names) > MAX_FIELDS:
        raise ValueError(f"{side}: there may be at most {MAX_FIELDS:,}")
    if not all(name and isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ValueError(f"{side}: each needs a name of its own, got {listing(names)}")
    return tuple(_read_tensor(f"{side}: {quote(name)}", str(name), each) for name, each in pairs)


def _read_tensor(place: str, name: str, given: object) -> FieldSpec:
    keys = normal_keys(given) if isinstance(given, dict) else {"type": given}
    if unknown := keys.keys() - {"name", "shape", *_TYPE_KEYS}:
        key = min(unknown)
        raise ValueError(f"{place}: unknown key {quote(key)}; {suggest(key, ['type', 'shape'])}")
    written = str(next((keys[key] for key in _TYPE_KEYS if key in keys), "")).strip().lower()
    if (kind := _V2_FLOATS.get(written, written)) not in _TYPES:
        raise ValueError(f"{place}: unknown type {quote(written)}; {suggest(written, _TYPES)}")
    if (shape := keys.get("shape")) is None:
        return FieldSpec(name, kind, None)
    if not isinstance(shape, list) or len(shape) > MAX_RANK or not all(map(_is_size, shape)):
        problem = f"expected up to {MAX_RANK} sizes, with -1 for any, got {quote(shape)}"
        raise ValueError(f"{place}: shape: {problem}")
    return FieldSpec(name, kind, tuple(None if size == -1 else size for size in shape))


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and -1 <= size < 2**63)


# TF Serving

TF_PORT_VARIABLE = "CORTEX_TF_BASE_SERVING_PORT"
_ADDRESS = re.compile(
    r"(?:\[[0-9a-fA-F:.]+\]|[A-Za-z_][\w.-]*|[0-9][\w-]*\.[\w.-]+)(?::([0-9]{1,5}))?"
)
_ADDRESS_FORM = "expected the host and gRPC port, such as localhost:8500"


def for_worker(spec: ApiSpec, index: int) -> ApiSpec:
    """Return the spec with that worker's own TF Serving, if each worker has one."""
    server = spec.predictor.tf_serving
    if server is None or not server.one_per_worker:
        return spec
    host, _, port = server.address.rpartition(":")
    server = replace(server, address=f"{host}:{int(port) + index}")
    return replace(spec, predictor=replace(spec.predictor, tf_serving=server))


def _resolve_tf_serving(selection: Selection) -> TfServingSpec | None:
    """Return the TF Serving that the environment or the file names, if either does."""
    predictor, key = selection.entry.predictor, "predictor.tf_serving"
    if predictor.type in RUNTIMES and predictor.type != "tensorflow":
        if predictor.tf_serving:
            raise selection.error(key, 'it needs "type: tensorflow"')
        return None
    given = predictor.tf_serving or TfServingSpec()
    address = _address_in_variables(selection.environ)
    if address is None and given.address:
        address = _with_port(given.address.strip().removeprefix("grpc://"))
        if address is None:
            raise selection.error(f"{key}.address", f"{_ADDRESS_FORM}, got {quote(given.address)}")
    if address is None:
        if predictor.tf_serving:
            raise selection.error(key, '"address" or --tf-serve-port is required')
        return None
    if not given.timeout:
        raise selection.error(f"{key}.timeout", "expected a duration above zero")
    return replace(
        given,
        address=address,
        startup_timeout=given.timeout if given.startup_timeout is None else given.startup_timeout,
        tls=_resolve_tls(selection, given.tls or False),
        one_per_worker="CORTEX_MULTIPLE_TF_SERVERS" in selection.environ,
    )


def _address_in_variables(environ: Mapping[str, str]) -> str | None:
    host = environ.get("CORTEX_TF_SERVING_HOST", "").strip()
    port = (environ.get(TF_PORT_VARIABLE) or environ.get("CORTEX_TF_SERVING_PORT") or "").strip()
    if not host and not port:
        return None
    if host.count(":") > 1 and not host.startswith("["):
        host = f"[{host}]"
    text = f"{host or 'localhost'}:{port or 9000}"
    if _with_port(text) is None:
        raise SpecError(
            f"CORTEX_TF_SERVING_HOST and {TF_PORT_VARIABLE}: {_ADDRESS_FORM}, got {quote(text)}"
        )
    return text


def _with_port(address: str) -> str | None:
    """Return the address, with TF Serving's usual port if it has none, or None if it is invalid."""
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[1] or 1) < 65536:
        return None
    return address if match[1] else f"{address}:8500"


def _resolve_tls(selection: Selection, given: bool | TlsSpec) -> TlsSpec | None:
    key = "predictor.tf_serving.tls"
    if isinstance(given, bool):
        return TlsSpec() if given else None
    if (given.cert_file is None) != (given.key_file is None):
        raise selection.error(key, 'give "cert_file" with "key_file"')
    files = (given.ca_file, given.cert_file, given.key_file)
    return TlsSpec(*(file and resolve_url(selection, key, file) for file in files))
