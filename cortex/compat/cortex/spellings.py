"""Moves the values of keys from Cortex's earlier releases to today's keys."""

from typing import Any

from msgspec.structs import replace

from cortex.config.keys import keys_of
from cortex.config.predictor_spec import PredictorSpec
from cortex.config.selection import Selection
from cortex.config.spec import HandlerBlock

# In 0.9 these stood at the top of an entry. In 0.10 and 0.11 they made up one of the blocks.
_TOP_LEVEL = ("model", "model_format", "request_handler", "tf_signature_key")
_BLOCKS = ("tensorflow", "onnx")


def move_older_keys(selection: Selection) -> Selection:
    """Return the API with a `predictor`, and with no value that only an older key holds."""
    entry = selection.entry
    predictor, older_names = _predictor(selection)
    for section, prefix, new, old in (
        (entry, "", "tracker", "monitoring"),
        (predictor, "predictor.", "config", "metadata"),
        (predictor, "predictor.", "model", "model_path"),
        (predictor, "predictor.", "models", "multi_model_reloading"),
    ):
        if getattr(section, old):
            if getattr(section, new):
                raise selection.error(prefix + old, f'give "{new}" or "{old}", not both')
            older_names[prefix + new] = prefix + old
    predictor = replace(
        predictor,
        config=predictor.config or predictor.metadata,
        model=predictor.model or predictor.model_path,
        models=predictor.models or predictor.multi_model_reloading,
        workers=predictor.workers or entry.autoscaling.workers_per_replica,
        threads=predictor.threads or entry.autoscaling.threads_per_worker,
    )
    networking = replace(
        entry.networking,
        endpoint=entry.networking.endpoint or entry.endpoint,
        local_port=entry.networking.local_port if entry.port is None else entry.port,
    )
    tracker = entry.tracker or entry.monitoring
    entry = replace(entry, predictor=predictor, networking=networking, tracker=tracker)
    return replace(selection, entry=entry, older_names=older_names)


def _predictor(selection: Selection) -> tuple[PredictorSpec, dict[str, str]]:
    """Return the predictor, wherever the entry gives it, and the file's names for its keys."""
    entry = selection.entry
    is_task = str(entry.kind) == "TaskAPI"
    if entry.definition:
        if not is_task or entry.predictor:
            raise selection.error("definition", 'it takes the place of "predictor" in a TaskAPI')
        names = {f"predictor.{key}": f"definition.{key}" for key in keys_of(PredictorSpec)}
        return entry.definition, names | {"predictor": "definition"}
    older = [key for key in (*_BLOCKS, *_TOP_LEVEL) if getattr(entry, key)]
    if older and (entry.predictor or not entry.emulates):
        problem = 'this is a key of Cortex 0.11 or earlier; say it under "predictor"'
        raise selection.error(older[0], problem)
    if entry.predictor:
        return entry.predictor, {}

    kind: Any
    if older and older[0] in _BLOCKS:
        if len(older) > 1:
            raise selection.error(older[1], f'give "{older[0]}" or "{older[1]}", not both')
        kind, block, prefix = older[0], getattr(entry, older[0]), f"{older[0]}."
    elif entry.model:
        is_onnx = entry.model.lower().endswith(".onnx")
        kind, prefix = entry.model_format or ("onnx" if is_onnx else "tensorflow"), ""
        block = HandlerBlock(entry.model, entry.request_handler, entry.tf_signature_key)
    else:
        needed = "definition" if is_task else "predictor"
        raise selection.document.error(selection.path, f'the key "{needed}" is required')
    predictor = PredictorSpec(
        type=kind,
        path=block.request_handler,
        model=block.model,
        config=block.metadata,
        python_path=block.python_path,
        signature_key=block.signature_key,
        has_handlers=True,
    )
    names = {f"predictor.{key}": prefix + key for key in ("model", "python_path", "signature_key")}
    return predictor, names | {"predictor.path": prefix + "request_handler"}
