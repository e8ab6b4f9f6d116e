"""Reads `predictor.signature`: the tensors that a predictor, and not its model, takes and gives."""

from collections.abc import Mapping

from cortex.lib.spec.api_spec import FieldSpec, SignatureSpec
from cortex.lib.spec.validation import normal_keys
from cortex.lib.wording import listing, quote, suggest

MAX_FIELDS, MAX_RANK = 1000, 32

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_TYPES = {name: name for name in ("bool", *_INTEGERS, *_FLOATS.values(), "string", "bytes")}
_TYPE_KEYS = ("type", "dtype", "datatype")


def read_signature(given: Mapping[str, object]) -> SignatureSpec:
    """Raises ValueError."""
    keys = normal_keys(given)
    if not keys or not keys.keys() <= {"inputs", "outputs"}:
        raise ValueError(f'expected "inputs" and "outputs", got {listing(given)}')
    return SignatureSpec(*(_fields(side, keys.get(side, {})) for side in ("inputs", "outputs")))


def _fields(side: str, given: object) -> tuple[FieldSpec, ...]:
    """By name, as `GET /predict` shows a model's; or in a list, as V2's metadata does."""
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
    return tuple(_field(f"{side}: {quote(name)}", str(name), each) for name, each in pairs)


def _field(place: str, name: str, given: object) -> FieldSpec:
    keys = normal_keys(given) if isinstance(given, dict) else {"type": given}
    for key in keys.keys() - {"name", "shape", *_TYPE_KEYS}:
        raise ValueError(f"{place}: unknown key {quote(key)}; {suggest(key, ['type', 'shape'])}")
    written = str(next((keys[key] for key in _TYPE_KEYS if key in keys), "")).strip().lower()
    if (kind := (_TYPES | _FLOATS).get(written)) is None:
        raise ValueError(f"{place}: unknown type {quote(written)}; {suggest(written, _TYPES)}")
    if (shape := keys.get("shape")) is None:
        return FieldSpec(name, kind, None)
    if not isinstance(shape, list) or len(shape) > MAX_RANK or not all(map(_is_size, shape)):
        problem = f"expected up to {MAX_RANK} sizes, with -1 for any, got {quote(shape)}"
        raise ValueError(f"{place}: shape: {problem}")
    return FieldSpec(name, kind, tuple(None if size == -1 else size for size in shape))


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, str) or (type(size) is int and -1 <= size < 2**63)
