"""Tells which release of Cortex a file is for, and turns that release into ordinary options.

It also moves the values of earlier releases' keys to today's keys.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from cortex.config.behaviour import JobMetricNames, KeyDefaults, MetricNames
from cortex.config.keys import keys_of
from cortex.config.predictor_spec import DEFAULT_MODEL, PredictorSpec
from cortex.config.selection import Selection, entries_of
from cortex.config.spec import ApiSpec, HandlerBlock
from cortex.config.validation import normal_keys
from cortex.lib.document import Document, KeyPath
from cortex.lib.wording import quote

FIRST_MINOR, LAST_MINOR = 9, 33

_MESSAGE = "make a prediction by sending a post request to this endpoint with a json "
_READY = ("/mnt/workspace/api_readiness.txt", "/mnt/workspace")
_LIVE = ("/mnt/workspace/api_liveness.txt", "/mnt/workspace")

# The options that each minor release changed, by their group in `ApiSpec`; config/behaviour.py
# says what each means. A change holds until a later row changes it again.
_CHANGES: dict[int, dict[str, dict[str, Any]]] = {
    9: dict(
        defaults=dict(
            threads=4,
            timeout=None,
            batching="off",
            missing_values="nan",
            cors_origins=("*",),
            endpoint="/{app}/{name}",
            max_tries=1,
            call_timeout=None,
            poll_interval=None,
            model_name=DEFAULT_MODEL,
            tf_model_name="model",
            tag_sets=(("AppName:{app}", "APIName:{name}", "APIID:{id}"),),
        ),
        http=dict(
            query_chooses_model=False,
            message=_MESSAGE + "sample",
            summary_has_client=True,
            signature_route=True,
            sorted_json=True,
            json_errors=False,
            failure=(406, "prediction failed: error: {place}: {message}: runtime exception"),
            malformed_json_text="malformed json",
            preflight_status=200,
            cors_credentials=True,
            cors_max_age=1728000,
        ),
        tensors=dict(
            folds_flat_lists=True,
            null_input_is_absent=True,
            plain_tf_inputs=True,
            flat_tf_outputs=True,
        ),
        loading=dict(
            module_functions=True,
            project_before_packages=False,
            payload_label="sample",
            use_model_dir="always",
            tf_serving_reads_model_dir=True,
        ),
        metrics=dict(tracks_rows=False, classes_folder="{id}/classes"),
        probe_files=dict(readiness=(("/health_check.txt", "/mnt/project"),)),
    ),
    12: dict(
        http=dict(message=_MESSAGE + "payload", signature_route=False),
        loading=dict(module_functions=False, payload_label="payload"),
    ),
    13: dict(defaults=dict(endpoint="/{name}", tag_sets=KeyDefaults().tag_sets)),
    14: dict(
        defaults=dict(threads=1),
        http=dict(
            sorted_json=False,
            failure=(500, "internal server error"),
            fault_text="internal server error",
            malformed_json_text=None,
            bad_body_is_text=True,
            preflight_status=204,
        ),
        probe_files=dict(
            readiness=(_READY, ("/mnt/api_readiness.txt", "/mnt/project")),
            liveness=(_LIVE, ("/mnt/api_liveness.txt", "/mnt/project")),
            requests=(("/mnt/requests", "/mnt/requests"),),
        ),
    ),
    16: dict(http=dict(str_is_text=True)),
    17: dict(
        defaults=dict(tag_sets=(("APIName:{name}",), ("APIName:{name}", "APIID:{id}"))),
        http=dict(literal_content_types=True, text_is_bytes=True),
        metrics=dict(classes_folder="classes"),
    ),
    18: dict(
        defaults=dict(tf_model_name=DEFAULT_MODEL),
        loading=dict(tf_serving_reads_model_dir=False),
    ),
    20: dict(
        defaults=dict(
            tag_sets=(
                ("APIName:{name}",),
                ("APIName:{name}", "PredictorID:{predictor_id}", "DeploymentID:{deployment_id}"),
            )
        ),
        probe_files=dict(readiness=(_READY,), liveness=(_LIVE,)),
    ),
    22: dict(
        defaults=dict(versions="all", poll_interval=10.0),
        loading=dict(use_model_dir="if_path_is_missing"),
    ),
    25: dict(http=dict(text_is_bytes=False)),
    28: dict(
        defaults=dict(
            metric_names=MetricNames(
                status="cortex_status_code", latency="cortex_latency", code_tag="response_code"
            ),
            tag_sets=(
                ("api_name:{name}",),
                (
                    "api_name:{name}",
                    "api_id:{id}",
                    "predictor_id:{predictor_id}",
                    "deployment_id:{deployment_id}",
                ),
            ),
        ),
        metrics=dict(
            statsd_port=9125,
            job_names=JobMetricNames(
                succeeded="cortex_batch_succeeded",
                failed="cortex_batch_failed",
                seconds="cortex_time_per_batch",
                rows_succeeded="cortex_rows_succeeded",
                rows_failed="cortex_rows_failed",
                api_tag="api_name",
                job_tag="job_id",
            ),
        ),
    ),
}

# Keys that only later releases have, and what to do about each.
_TOO_NEW = {
    "handler": "this is a file for Cortex 0.34 or later, and the last release served is 0.33. "
    'Rename "handler" to "predictor", the class Handler to PythonPredictor or TensorFlowPredictor, '
    "its handle_post to predict, and model_client to python_client",
    "pod": "this is a file for Cortex 0.36 or later, which runs containers of your own. Replace "
    '"pod" with "predictor: {type: python, path: predictor.py}", and move the code that answers a '
    "request into the predict method of a class PythonPredictor in that file",
}
_GUESS_NOTE = "that release is a guess from the keys; state it with compat or CORTEX_VERSION"


class _Release(NamedTuple):
    """Identifies release 0.`minor`."""

    minor: int
    is_guess: bool = False


def check_release(document: Document, path: KeyPath, keys: Mapping[str, Any]) -> None:
    """Raise SpecError if the entry at `path` is for a release after the last that is served."""
    for key, advice in _TOO_NEW.items():
        if key in keys:
            raise document.error((*path, key), advice)


def apply_release(selection: Selection) -> Selection:
    """Return the API under today's keys, with the options of its Cortex release, if any."""
    if release := _release_of(selection):
        environ = dict(selection.environ)
        if "PYTHON_PATH" in environ:
            environ.setdefault("CORTEX_PYTHON_PATH", environ["PYTHON_PATH"])
        entry = _with_release_options(selection.entry, release)
        selection = replace(selection, entry=entry, environ=environ)
    return _move_older_keys(selection)


def _with_release_options(entry: ApiSpec, release: _Release) -> ApiSpec:
    for since, groups in _CHANGES.items():
        if since <= release.minor:
            changed = {name: replace(getattr(entry, name), **new) for name, new in groups.items()}
            entry = replace(entry, **changed)
    compat = f"0.{release.minor}"
    if release.is_guess and entry.http.text_is_bytes:
        # Only 0.17 to 0.24 gave a text body as bytes, and a file that is guessed to be for 0.18 may
        # be for a later release. `cortex push` stores `compat`, so "+guess" records this choice.
        entry = replace(entry, http=replace(entry.http, text_is_bytes=False))
        compat += "+guess"
    notes = (_GUESS_NOTE,) if release.is_guess else ()
    return replace(entry, compat=compat, emulates=f"Cortex 0.{release.minor}", notes=notes)


def _release_of(selection: Selection) -> _Release | None:
    """Return the release that is stated, recorded or guessed, or None if the file is our own."""
    document = selection.document
    if (value := selection.raw_keys.get("compat")) is not None:
        path = (*selection.path, "compat")
        if stated := _parse_release(document.spelling(path) or value):
            return stated
        expected = f'expected a release of Cortex from "0.{FIRST_MINOR}" to "0.{LAST_MINOR}"'
        raise document.error(path, f"compat: {expected}, got {quote(value)}")
    if not selection.is_written_for_cortex:
        return None
    return (
        _parse_release(selection.environ.get("CORTEX_VERSION"))
        or _recorded_release(normal_keys(document.value))
        or _Release(_guess_minor(selection), is_guess=True)
    )


def _parse_release(text: object) -> _Release | None:
    """Read a release's number, such as v0.20.1. One out of range counts as the nearest in it."""
    match = re.fullmatch(r"v?([0-9]{1,4})\.([0-9]{1,4})([.+-].*)?", str(text).strip().lower())
    if match is None:
        return None
    minor = LAST_MINOR if int(match[1]) else min(max(int(match[2]), FIRST_MINOR), LAST_MINOR)
    return _Release(minor, is_guess=match[3] == "+guess")


def _recorded_release(stored: Mapping[str, Any]) -> _Release | None:
    """Return the release that the operator noted in a context, or in a stored spec's key."""
    cluster = normal_keys(stored.get("cluster_config") or stored.get("cortex_config"))
    in_key = re.search(r"([0-9.]+)-spec\.\w+$", str(stored.get("key"))[-100:])
    return _parse_release(cluster.get("api_version") or (in_key and in_key[1]))


def _guess_minor(selection: Selection) -> int:
    """Guess the release from the keys of all of the file's entries."""
    entries = list(map(normal_keys, entries_of(selection.document).values()))
    kinds = {str(entry.get("kind")).strip().lower() for entry in entries} - {"api"}
    top_keys = {key for entry in entries for key in entry}
    predictor_keys = {key for entry in entries for key in normal_keys(entry.get("predictor"))}
    if any(kind.endswith(("api", "splitter")) for kind in kinds):  # such as RealtimeAPI
        return LAST_MINOR
    if top_keys & {"monitoring", "networking"}:
        return 18
    if predictor_keys & {"model_path", "models", "image"}:
        return 18
    if any("model" in entry and "predictor" not in entry for entry in entries):
        return 9
    if top_keys & {"tensorflow", "onnx"} or "metadata" in predictor_keys:
        return 11
    if selection.entry.app_name is not None:
        return 12 if "type" in predictor_keys else 11
    return 13


# Keys of earlier releases

# In 0.9 these stood at the top of an entry. In 0.10 and 0.11 they were in one of `_BLOCKS`.
_TOP_LEVEL = ("model", "model_format", "request_handler", "tf_signature_key")
_BLOCKS = ("tensorflow", "onnx")


def _move_older_keys(selection: Selection) -> Selection:
    """Return the API with each value of an older or shorter key copied to today's key."""
    entry = selection.entry
    predictor, older_names = _find_predictor(selection)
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


def _find_predictor(selection: Selection) -> tuple[PredictorSpec, dict[str, str]]:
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
