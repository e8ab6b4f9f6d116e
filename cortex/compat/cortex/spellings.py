"""Rewrites the keys of Cortex's earlier releases as today's."""

from typing import Literal

from msgspec.structs import replace

from cortex.config import schema
from cortex.config.selection import Selection

_TOP_LEVEL = ("model", "model_format", "request_handler", "tf_signature_key")
_BLOCKS: tuple[Literal["tensorflow", "onnx"], ...] = ("tensorflow", "onnx")


def modernised(selection: Selection) -> Selection:
    """Its entry has a `predictor`, and nothing is left that only an older key says."""
    entry = selection.entry
    predictor, spelt = _predictor(selection)
    for one, other, section, prefix in (
        ("tracker", "monitoring", entry, ""),
        ("config", "metadata", predictor, "predictor."),
        ("model", "model_path", predictor, "predictor."),
        ("models", "multi_model_reloading", predictor, "predictor."),
    ):
        if getattr(section, other):
            if getattr(section, one):
                raise selection.error(prefix + other, f'give "{one}" or "{other}", not both')
            spelt[prefix + one] = prefix + other
    scaling = entry.autoscaling
    predictor = replace(
        predictor,
        config=predictor.config or predictor.metadata,
        model=predictor.model or predictor.model_path,
        models=predictor.models or predictor.multi_model_reloading,
        processes_per_replica=predictor.processes_per_replica or scaling.workers_per_replica,
        threads_per_process=predictor.threads_per_process or scaling.threads_per_worker,
    )
    networking = replace(
        entry.networking,
        endpoint=entry.networking.endpoint or entry.endpoint,
        local_port=entry.networking.local_port if entry.local_port is None else entry.local_port,
    )
    entry = replace(
        entry, predictor=predictor, networking=networking, tracker=entry.tracker or entry.monitoring
    )
    return replace(selection, entry=entry, spelt=spelt)


def _predictor(selection: Selection) -> tuple[schema.Predictor, dict[str, str]]:
    entry = selection.entry
    if entry.definition:
        if entry.kind != "TaskAPI" or entry.predictor:
            raise selection.error("definition", 'it takes the place of "predictor" in a TaskAPI')
        keys = schema.Predictor.__struct_fields__
        spelt = {f"predictor.{key}": f"definition.{key}" for key in keys}
        return entry.definition, spelt | {"predictor": "definition"}
    loose = [key for key in _TOP_LEVEL if getattr(entry, key)]
    blocks = [key for key in _BLOCKS if getattr(entry, key)]
    if (older := [*blocks, *loose]) and (entry.predictor or selection.dialect.release is None):
        raise selection.error(
            older[0], 'this is a key of Cortex 0.11 or earlier; say it under "predictor"'
        )
    if entry.predictor:
        return entry.predictor, {}
    if blocks and len(older) > 1:
        raise selection.error(older[1], f'give "{older[0]}" or "{older[1]}", not both')
    if blocks:
        kind, block, prefix = blocks[0], getattr(entry, blocks[0]), f"{blocks[0]}."
    elif entry.model:
        guess: Literal["onnx", "tensorflow"]
        guess = "onnx" if entry.model.lower().endswith(".onnx") else "tensorflow"
        kind, prefix = entry.model_format or guess, ""
        block = schema.Handled(entry.model, entry.request_handler, entry.tf_signature_key)
    else:
        needed = "definition" if entry.kind == "TaskAPI" else "predictor"
        raise selection.document.error(selection.path, f'the key "{needed}" is required')
    predictor = schema.Predictor(
        type=kind,
        path=block.request_handler,
        model=block.model,
        config=block.metadata,
        python_path=block.python_path,
        signature_key=block.signature_key,
    )
    spelt = {f"predictor.{key}": prefix + key for key in ("model", "python_path", "signature_key")}
    return predictor, spelt | {"predictor.path": prefix + "request_handler"}
