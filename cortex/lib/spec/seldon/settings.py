"""What a Seldon class is built with, and how it answers."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType

from cortex.config.spec import Convention, PredictorSpec
from cortex.lib.errors import SpecError
from cortex.lib.wording import listing, quote

PARAMETERS, GENERATION = "PREDICTIVE_UNIT_PARAMETERS", "SELDON_GENERATION"

_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")


class SeldonSettings(Convention, frozen=True):
    parameters: Mapping[str, object]
    is_old: bool  # of seldon-core 0.2
    unit: str | None  # its node in a graph
    image: str | None
    labels: Mapping[str, str]  # for its metrics
    includes_metrics: bool  # in replies
    metadata: str | None  # YAML


def read_settings(predictor: PredictorSpec, variables: Mapping[str, str]) -> SeldonSettings:
    is_old, get = _is_old(predictor, variables), variables.get
    config = {str(k): v for k, v in predictor.config.items() if not str(k).startswith("waitress_")}
    return SeldonSettings(
        "seldon",
        MappingProxyType(_parameters(get(PARAMETERS, "[]"), is_old) | config),
        is_old,
        get("PREDICTIVE_UNIT_ID"),
        get("PREDICTIVE_UNIT_IMAGE"),
        MappingProxyType(_labels(variables)),
        is_on(variables, "INCLUDE_METRICS_IN_CLIENT_RESPONSE", default=True),
        get("MODEL_METADATA"),
    )


def is_on(variables: Mapping[str, str], name: str, *, default: bool = False) -> bool:
    try:
        return _boolean(variables[name]) if name in variables else default
    except ValueError:
        raise SpecError(f"{name}: expected true or false, got {quote(variables[name])}") from None


def split_image(image: str | None) -> tuple[str, str]:
    name, colon, version = (image or "").rpartition(":")
    return (name, version) if colon and "/" not in version else (image or "", "")


def _is_old(predictor: PredictorSpec, variables: Mapping[str, str]) -> bool:
    from cortex.lib.spec.seldon.source import looks_old

    if (stated := variables.get(GENERATION)) is not None:
        if stated.lower() not in ("old", "new"):
            raise SpecError(f'{GENERATION}: expected "old" or "new", got {quote(stated)}')
        return stated.lower() == "old"
    code = predictor.code
    assert code is not None
    files = (Path(code.project, each) for each in (code.path, code.dependencies.pip))
    return variables.get("API_TYPE", "").upper() == "FBS" or looks_old(*files)


def _labels(variables: Mapping[str, str]) -> dict[str, str]:
    image, version = split_image(variables.get("PREDICTIVE_UNIT_IMAGE"))
    try:
        predictor_version = json.loads(variables.get("PREDICTOR_LABELS", "{}")).get("version")
    except (ValueError, AttributeError, RecursionError):
        raise SpecError("PREDICTOR_LABELS: expected a JSON object") from None
    labels = {
        "deployment_name": variables.get("SELDON_DEPLOYMENT_ID"),
        "predictor_name": variables.get("PREDICTOR_ID"),
        "predictor_version": predictor_version,
        "model_name": variables.get("PREDICTIVE_UNIT_ID"),
        "model_image": image,
        "model_version": version,
    }
    return {key: str(value) for key, value in labels.items() if value}


def _parameters(text: str, is_old: bool) -> dict[str, object]:
    example = '[{"name": "k", "value": "3", "type": "INT"}]'
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        raise SpecError(f"{PARAMETERS}: expected JSON such as {example}, got {quote(text)}")
    readers: dict[str, Callable[[str], object]] = {"INT": int, "FLOAT": float, "DOUBLE": float}
    readers |= {"STRING": str, "BOOL": bool if is_old else _boolean}
    parameters: dict[str, object] = {}
    for entry in entries:
        keys = {k.lower(): v for k, v in entry.items()} if isinstance(entry, dict) else {}
        name, value, kind = keys.get("name"), keys.get("value"), str(keys.get("type")).upper()
        if not isinstance(name, str) or value is None:
            raise SpecError(f"{PARAMETERS}: expected entries as in {example}, got {quote(entry)}")
        place = f"{PARAMETERS}: {quote(name)}"
        if (read := readers.get(kind.strip())) is None:
            got = quote(keys.get("type"))
            raise SpecError(f"{place}: expected a type among {listing(readers)}, got {got}")
        try:
            parameters[name] = read(value if read in (bool, str) else str(value))
        except ValueError:
            raise SpecError(f"{place}: {quote(value)} is not of type {kind}") from None
    return parameters


def _boolean(text: str) -> bool:
    if (word := text.strip().lower()) not in (*_YES, *_NO):
        raise ValueError
    return word in _YES
