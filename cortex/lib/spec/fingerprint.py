"""The id of an API whose spec gives none.

Dashboards and stored classes are filed under it, so it must outlast additions to the schema.
"""

import hashlib

from msgspec.structs import replace

from cortex.lib.spec import schema

# These count whatever their values. Any other key counts only when it is set.
_ALWAYS: dict[type[schema.Section], str] = {
    schema.Entry: "predictor name kind compat tracker limits cors debug endpoint networking "
    "spec_version id key project_key metadata_root",
    schema.Predictor: "type path model models config env python_path threads_per_process "
    "compute_threads providers missing_values log_level",
    schema.Models: "path file",
    schema.Tracker: "model_type key max_classes",
    schema.Limits: "max_body_size timeout",
    schema.Networking: "endpoint local_port",
}


def fingerprint(entry: schema.Entry) -> str:
    """How many workers there are, and how much they take on, does not count."""
    entry = replace(
        entry,
        predictor=entry.predictor and replace(entry.predictor, processes_per_replica=None),
        autoscaling=schema.Autoscaling(threads_per_worker=entry.autoscaling.threads_per_worker),
    )
    return hashlib.sha256(_text(entry).encode()).hexdigest()[:16]


def _text(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if not isinstance(value, schema.Section):
        return ascii(value)
    names = _ALWAYS.get(type(value), "").split()
    names += sorted(set(schema.keys_set(value)) - set(names))
    return f"{type(value).__name__}({', '.join(f'{n}={_text(getattr(value, n))}' for n in names)})"
