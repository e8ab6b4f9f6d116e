"""Keeps a process's latest requests, and puts their rows into the bins of a reference.

A small request is only appended to a list, and is read when somebody asks for a report. So the cost
does not grow with the rate of requests, and the newest ones are always all there.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.core.bodies import HttpBody
from cortex.core.context import RequestContext
from cortex.core.references import LoadedReference, load_reference
from cortex.lib.drift.cells import MAX_TEXT, compact, predicted_cells, sample
from cortex.lib.drift.files import references_in
from cortex.lib.drift.report import DriftReport, Profile
from cortex.lib.drift.windows import WINDOW_ROWS, NewRows
from cortex.lib.errors import HTTPError, SpecError
from cortex.lib.metrics.prometheus import DriftRows, Snapshot
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.wording import quote
from cortex.models.registry import ModelRegistry
from cortex.models.version import ModelVersion

MAX_REQUEST_ROWS = 100  # so that one request cannot fill the window
REPORT_SECONDS = 5.0  # between two reports to statsd
_SMALL_BYTES = 16 * 1024
# Any other request is read at once, or left out if that would take too much of the worker's time.
_READING_SHARE, _READING_BURST_SECONDS = 0.02, 0.25


class Observation(Struct, gc=False):
    """Holds the inputs of one request or one batch, and then its prediction."""

    time: float
    key: str  # the entry of the result that is the prediction
    source: Any  # an `HttpBody` or a model's inputs, if it has not been read yet
    cells: Any = None
    predicted: Sequence[Any] = ()  # one for each row

    def add_result(self, result: Any) -> None:
        """Copy the prediction out of a result, which user code may change afterwards."""
        value = result.get(self.key) if type(result) is dict else None
        if type(value) is float or (type(value) is str and len(value) < MAX_TEXT):
            self.predicted = (value,)  # the commonest cases, without the work below
        elif type(value) is np.ndarray and value.ndim == 1:
            cells = sample(value, MAX_REQUEST_ROWS)
            self.predicted = cells if value.dtype.kind in "fiub" else list(map(compact, cells))
        else:
            with suppress(Exception):  # The result is the user's own object.
                self.predicted = predicted_cells(result, self.key, MAX_REQUEST_ROWS)


class DriftBuffer:
    """Holds a reference, and the requests that have come since the last report."""

    def __init__(self, reference: LoadedReference) -> None:
        self.reference, self.key = reference, reference.key
        self.requests: deque[Observation] = deque(maxlen=WINDOW_ROWS)  # It needs no lock.
        self._may_read_at = 0.0

    def add(self, source: Any, size: int) -> Observation | None:
        """Keep a body or a model's inputs, unless that is left out to save time.

        `size` is the bytes that they came in, or 0 if that is unknown or they may change.
        """
        reference, now = self.reference, monotonic()
        if 0 < size <= _SMALL_BYTES:
            observation = Observation(now, reference.key, source)
        elif now >= self._may_read_at:
            cells = {name: list(map(compact, x)) for name, x in _read(reference, source).items()}
            observation = Observation(now, reference.key, None, cells)
            earliest = max(self._may_read_at, now - _READING_BURST_SECONDS / _READING_SHARE)
            self._may_read_at = earliest + (monotonic() - now) / _READING_SHARE
        else:
            return None
        self.requests.append(observation)
        return observation

    def take(self) -> NewRows:
        """Return the newest rows, and forget the requests."""
        reference, taken, count = self.reference, [], 0
        for each in reversed([self.requests.popleft() for _ in range(len(self.requests))]):
            if count >= WINDOW_ROWS or reference.bins is None:
                break
            cells = _read(reference, each.source) if each.cells is None else each.cells
            taken.append((each.time, (cells, each.predicted)))
            count += max(map(len, cells.values()), default=1)
        binned = reference.bins.bin_rows([x for _, x in taken]) if reference.bins else []
        rows = [(time, row) for (time, _), rows in zip(taken, binned, strict=True) for row in rows]
        return NewRows(reference.profile, rows[::-1])


def _read(reference: LoadedReference, source: Any) -> dict[str, list[Any]]:
    try:
        payload = source if isinstance(source, dict) else source.payload()
    except Exception:  # Not every protocol's body has a payload.
        return {}
    return reference.cells_of(payload, MAX_REQUEST_ROWS)


class DriftMonitor:
    """Watches one API's requests in one process."""

    def __init__(
        self, spec: ApiSpec, models: ModelRegistry, recorder: Recorder, *, is_job: bool
    ) -> None:
        self.is_observing = False  # Each request to the predictor is to be given to `observe`.
        self._is_job = is_job  # A job counts its rows itself.
        self._has_reference = False
        self._spec, self._models, self._recorder = spec, models, recorder
        self._project_files: list[Path] = []
        # A model with no code has a buffer for each version instead.
        self._of_project: DriftBuffer | None = None
        self._has_versions = False  # Some version has had a reference.
        self._gather: Callable[[], list[DriftReport]] | None = None
        # It guards `_has_reference` and `_gather`, and allows one `take`.
        self._lock = threading.Lock()

    def open(self, project: Path | None) -> None:
        """Find the project's reference, or else one beside a model's file. Raises StartError."""
        spec, models = self._spec, self._spec.predictor.models
        if spec.reference is False:
            return
        if isinstance(spec.reference, str):
            if not (project and (project / spec.reference).is_file()):
                raise SpecError(f"reference: the project has no file {quote(spec.reference)}")
            self._project_files = [project / spec.reference]
        elif project:
            self._project_files = references_in(project)
        path = models.named[0].path if models and models.is_single else None
        if not self._project_files and path and os.path.isfile(path):
            self._project_files = references_in(Path(path).parent)
        if self._project_files and self._spec.predictor.has_code:
            self._of_project = self._new_buffer(self._project_files, spec.name, None)

    def on_load(self, version: ModelVersion) -> None:
        """Give a version that is being loaded its own reference, or else the project's."""
        if self._spec.reference is False:
            return
        own = references_in(version.folder) if version.folder else []
        if files := own or ([] if self._spec.predictor.has_code else self._project_files):
            version.drift_buffer = self._new_buffer(
                files, self._spec.public_name(version.name), version
            )

    def buffer_of(self, model: str | None) -> DriftBuffer | None:
        """Return the buffer of a model's latest version, or else that of the project."""
        models = self._models.models
        only = next(iter(models), "") if len(models) == 1 else ""
        versions = models.get(self._models.single or model or only)
        latest = versions.latest() if versions else None
        return (latest and latest.drift_buffer) or self._of_project

    def observe(self, context: RequestContext) -> None:
        """Keep a request to a predictor, which has not yet seen its payload."""
        buffer = self.buffer_of(context.chosen_model) if self._has_versions else self._of_project
        if buffer is None:
            return
        # This is the first case of `add`, written out to save a call on each request.
        if type(body := context.body) is HttpBody and 0 < context.size <= _SMALL_BYTES:
            context.observation = observation = Observation(context.since, buffer.key, body)
            buffer.requests.append(observation)
        else:
            context.observation = buffer.add(body, 0)

    def snapshot(self) -> Snapshot:
        """Return the rows that have come since the last call, for the server's windows."""
        if self._is_job or not self._has_reference:
            return {}
        public, models = self._spec.public_name, self._models.models.copy()
        latest = {public(name): versions.latest() for name, versions in models.items()}
        buffers = {name: version.drift_buffer for name, version in latest.items() if version}
        if self._of_project and not buffers.get(self._spec.name):
            buffers[self._spec.name] = self._of_project
        with self._lock:
            rows = [
                x.take() if x else NewRows(Profile(name, None, ""), [])
                for name, x in buffers.items()
            ]
        return {"cortex_drift": DriftRows("", "", updates=rows)}

    def connect(self, gather: Callable[[], list[DriftReport]]) -> None:
        """Set what gives the reports of the whole server, and start sending those to statsd."""
        with self._lock:
            self._gather = gather
            if self._has_reference:
                self._start_reporting()

    def reports(self) -> list[DriftReport]:
        """Return a report for each model, with all workers' requests. Raises Unavailable."""
        reports = self._gather() if self._gather else []
        self._recorder.record_drift(reports)
        return reports

    def _new_buffer(
        self, files: list[Path], name: str, version: ModelVersion | None
    ) -> DriftBuffer:
        model = None if self._spec.predictor.has_code or version is None else version.loaded
        reference = load_reference(
            self._spec, files, name, version.version if version else None, model
        )
        with self._lock:
            if self._gather and not self._has_reference:
                self._start_reporting()
            self._has_reference = True
            self._has_versions |= version is not None
            self.is_observing = self._spec.predictor.has_code and not self._is_job
        return DriftBuffer(reference)

    def _start_reporting(self) -> None:
        def run() -> None:
            while True:
                sleep(REPORT_SECONDS)
                with suppress(HTTPError):
                    self.reports()

        threading.Thread(target=run, name="cortex-drift", daemon=True).start()
