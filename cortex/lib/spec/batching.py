"""Reads `batching`, and Cortex's `server_side_batching`."""

from collections.abc import Mapping

from cortex.lib.errors import SpecError
from cortex.lib.spec import schema
from cortex.lib.spec.api_spec import BatchingSpec
from cortex.lib.spec.selection import Selection
from cortex.lib.spec.units import Duration
from cortex.lib.spec.validation import normal_keys
from cortex.lib.wording import listing, quote

BATCHING_VARIABLE = "CORTEX_BATCHING"
MAX_WAIT_SECONDS = 60.0
_CORTEX_KEY = "predictor.server_side_batching"


def read_batching(selection: Selection, environ: Mapping[str, str]) -> BatchingSpec | None:
    given: bool | str | schema.Batching | None = selection.entry.batching
    predictor = selection.entry.predictor
    assert predictor is not None
    if predictor.server_side_batching and predictor.type != "tensorflow":  # that is TF Serving's
        if given is not None:
            raise selection.error("batching", f"it and {_CORTEX_KEY} are both set; keep one")
        if predictor.type in ("onnx", "openvino") or predictor.path is None:
            problem = "it is for a Python predictor; for a model, set `batching: auto` instead"
            raise selection.error(_CORTEX_KEY, problem)
        return server_side_batching(selection)
    if chosen := environ.get(BATCHING_VARIABLE, "").strip().lower():
        if chosen not in ("auto", "on", "off"):
            problem = f'expected "auto", "on" or "off", got {quote(chosen)}'
            raise SpecError(f"{BATCHING_VARIABLE}: {problem}")
        if not (chosen == "on" and isinstance(given, schema.Batching)):
            given = chosen
    if isinstance(given, schema.Batching):
        if given.max_wait > MAX_WAIT_SECONDS:
            raise selection.error("batching.max_wait", f"expected at most {MAX_WAIT_SECONDS:g}s")
        return BatchingSpec(given.max_batch_size, given.max_wait)
    if given in (True, "on"):
        return BatchingSpec(schema.Batching().max_batch_size, 0.0)
    if given == "auto" or (given is None and selection.dialect.batches):
        return BatchingSpec(schema.Batching().max_batch_size, 0.0, is_auto=True)
    return None


def server_side_batching(selection: Selection) -> BatchingSpec | None:
    """The schema keeps it as a plain mapping, because an API's default id depends on that."""
    predictor = selection.entry.predictor
    if not predictor or not predictor.server_side_batching:
        return None
    given = normal_keys(predictor.server_side_batching)
    if given.keys() != {"max_batch_size", "batch_interval"}:
        problem = f'expected "max_batch_size" and "batch_interval", got {listing(given)}'
        raise selection.error(_CORTEX_KEY, problem)
    size, interval = str(given["max_batch_size"]), given["batch_interval"]
    if not (size.isdecimal() and len(size) < 5 and 1 <= int(size) <= schema.MAX_BATCH_SIZE):
        problem = f"expected 1 to {schema.MAX_BATCH_SIZE}, got {quote(given['max_batch_size'])}"
        raise selection.error(f"{_CORTEX_KEY}.max_batch_size", problem)
    if type(interval) is int and selection.entry.project_key:  # as Go stores a duration
        interval = f"{interval}ns"
    try:
        seconds = Duration.parse(interval)
    except ValueError as error:
        raise selection.error(f"{_CORTEX_KEY}.batch_interval", str(error)) from None
    return BatchingSpec(int(size), seconds, through_predict=True)
