"""Decides whether a model's requests may run together, in the server and in jobs alike."""

from cortex.lib.batching.rows import label, row_inputs
from cortex.lib.client.versions import ModelVersion, Runnable
from cortex.lib.log import logger
from cortex.lib.spec.api_spec import BatchingSpec
from cortex.lib.wording import quote

_WAY_OUT = "if no row can affect another's answer, set `batching: on` or pass --batching on"


def why_unbatched(model: Runnable, spec: BatchingSpec) -> str | None:
    """Return why the model's requests must run one by one, or None if they may be batched."""
    by_row = row_inputs(model.signature)
    for field in model.signature.inputs:
        if field.required and field.name not in by_row:
            return f"the input {quote(field.name)} has no open first axis"
    if not spec.is_auto:  # The owner has said that its rows are independent.
        return None
    optional = (
        f"the input {quote(x.name)} is optional" for x in model.signature.inputs if not x.required
    )
    obstacle = model.batching_obstacle or next(optional, None)
    return obstacle and f"{obstacle}; {_WAY_OUT}"


def decide_batching(version: ModelVersion, spec: BatchingSpec | None) -> None:
    """Mark a version that has just been loaded as batched, or log why it is not."""
    if spec and version.loaded:
        if reason := why_unbatched(version.loaded, spec):
            logger.info("batching is off for %s: %s", label(version), reason)
        else:
            version.row_inputs = row_inputs(version.loaded.signature)
