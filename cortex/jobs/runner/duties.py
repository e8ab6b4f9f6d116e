"""What a runner does with each order."""

import copy
from collections.abc import Mapping
from functools import cached_property, partial
from time import perf_counter

from msgspec.structs import astuple, replace

from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.api import Api
from cortex.core.context import JOB_COMPLETE, PREDICT, RequestContext, call
from cortex.jobs.inputs.csv_rows import unclear_header
from cortex.jobs.inputs.rows import RowError, Rows, TableRows, rows_of
from cortex.jobs.runner.calls import LazyBody, explained, is_worth_repeating, json_of, serialise
from cortex.jobs.runner.model_rows import ModelScorer
from cortex.jobs.runner.orders import Assignment, Call, Called, Trouble, Work, Worked
from cortex.jobs.runner.predictor_rows import AsList, OneAtATime
from cortex.jobs.state.records import CellType, PinnedModels
from cortex.jobs.state.results import storable
from cortex.lib.errors import HTTPError, JobError, PredictorError, UnknownOperation
from cortex.lib.log import logger, user_traceback
from cortex.lib.mappings import MultiValues
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.tensor.json_codec import read_json, write_json
from cortex.lib.wording import listing, quote, suggest

_CELL_TYPES: dict[str, CellType] = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
}


class Duties:
    def __init__(self, api: Api, assignment: Assignment, pins: PinnedModels) -> None:
        self._api, self._assignment, self._pins = api, assignment, pins
        self._rows: Rows | None = None

    def do(self, order: Work | Call) -> Worked | Called | Trouble:
        """Raises StartError."""
        try:
            return self._work(order) if isinstance(order, Work) else self._call(order)
        finally:
            self._api.executor.background.wait()  # post_predict

    def _work(self, order: Work) -> Worked:
        if order.batch:
            self._rows = rows_of(order.batch, self._assignment.order, self._annotated)
            if isinstance(self._rows, TableRows) and not isinstance(self._way, ModelScorer):
                self._refuse_doubts(self._rows)
        assert self._rows is not None
        outcomes = self._way.run(self._rows, order.places)
        failed = list(map(type, outcomes)).count(RowError)
        return Worked(self._rows.lines(order.places, outcomes), failed)

    def _refuse_doubts(self, rows: TableRows) -> None:
        """Stop the job if a header or type is unclear, and the predictor does not settle it."""
        table, predictor = rows.table, self._api.spec.predictor
        declared = [x.name for x in predictor.signature.inputs] if predictor.signature else []
        own = [name for name in rows.names if name not in rows.implied]
        is_named = not {*declared, *self._api.predictor().columns}.isdisjoint(own)
        # Code that reads several columns by name fails by itself if the names are data.
        is_by_place = len(own) == 1 or isinstance(predictor.convention, SeldonSettings)
        if table.is_header_assumed and is_by_place and not is_named:
            raise JobError(f"the input: {unclear_header(own)}")
        for name in table.doubts.keys() & set(rows.names) - {*declared, *self._annotated}:
            kind = table.types[rows.places[name]]
            raise JobError(
                f"column {quote(name)}: {table.doubts[name]}; "
                f"say --type {quote(f'{name}=text')} or --type {quote(f'{name}={kind}')}"
            )

    @cached_property
    def _annotated(self) -> dict[str, CellType]:
        """Of the columns whose type neither `--type` nor `predictor.signature` gives."""
        signature, reading = self._api.spec.predictor.signature, self._assignment.order.reading
        declared = [field.name for field in signature.inputs] if signature else []
        given = {name.casefold() for name in (*reading.types, *declared)}
        types = {
            name: _CELL_TYPES[kind]
            for name, column in self._api.predictor().columns.items()
            for kind in column.types & _CELL_TYPES.keys()
            if len(column.types) == 1 and name.casefold() not in given
        }
        if types:
            logger.info(
                "in a table, the annotation of predict gives the type of %s", listing(types)
            )
        return types

    @cached_property
    def _way(self) -> ModelScorer | OneAtATime | AsList:
        api, model, tries = self._api, self._assignment.order.model, self._assignment.max_tries
        names = sorted({each.name for each in api.directory.entries()})
        if model is not None and model not in names:
            raise JobError(f"--model: no model named {quote(model)}; {suggest(model, names)}")
        is_bare = not api.predictor().has_code
        if is_bare and model is None:
            if len(names) > 1:
                raise JobError(f"the API has the models {listing(names)}; choose one with --model")
            model = names[0]
        pinned = self._pins.models.get(api.predictor().model or model or "")
        version = pinned[0].version if pinned else None
        if is_bare:
            try:
                return ModelScorer(api, str(model), version, tries)
            except HTTPError as error:
                is_worth_repeating(error)
                raise JobError(error.message) from None
        if api.spec.kind == "batch":
            return AsList(api, version, tries)
        return OneAtATime(api, model, version, tries)

    def _call(self, order: Call) -> Called:
        api, tries, began = self._api, self._assignment.max_tries, perf_counter()
        is_once = order.is_last or api.spec.kind == "task"
        while True:
            try:
                result = call(api.submit, request := self._request(order))
                called = Called(json_of(result), result.version)
                outcome = Outcome(200, 0, result.tracked, astuple(request.timings))
            except HTTPError as error:
                if order.is_last and isinstance(error, UnknownOperation):
                    return Called()
                if not is_once and is_worth_repeating(error) and (tries := tries - 1):
                    continue
                if is_once and isinstance(error, PredictorError):
                    cause = f"{error.place} failed:\n{user_traceback(error.cause)}"
                else:
                    cause = explained(error, order.id)
                called = Called(error=storable(error.message), cause=storable(cause))
                outcome = Outcome(error.status, 0)
            if order.envelope:
                api.record(replace(outcome, seconds=perf_counter() - began))
            return called

    def _request(self, order: Call) -> RequestContext:
        spec = self._api.spec
        if order.envelope is None:
            payload = LazyBody(partial(read_json, order.body))
            if spec.kind == "task":
                payload = LazyBody(partial(copy.deepcopy, dict(spec.predictor.config)))
            operation = JOB_COMPLETE if order.is_last else PREDICT
            return RequestContext(
                body=payload, id=order.id, operation=operation, serialise=lambda _: b"null"
            )
        body, headers = self._assignment.translation.body(order.body, order.envelope.headers, spec)
        query = MultiValues(order.envelope.query)
        chosen: Mapping[str, str] = query if spec.dialect.query_chooses_model else {}
        debug = spec.debug and query.get("debug", "").lower() == "true"
        return RequestContext(
            body=body,
            id=order.id,
            model=chosen.get("model"),
            version=chosen.get("version"),
            headers=headers,
            query=query,
            debug=debug,
            serialise=serialise,
            serialise_chunk=write_json,
        )
