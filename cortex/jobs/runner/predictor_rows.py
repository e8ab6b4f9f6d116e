"""Puts a batch's rows to user code: one at a time, or to a BatchAPI's, as a list."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cortex.compat.seldon.settings import SeldonSettings
from cortex.core.api import Api
from cortex.core.context import RawResponse, RequestContext, Streamed, call, call_each
from cortex.jobs.inputs.rows import RowError, RowResult, Rows, read_exact
from cortex.jobs.runner.batch_results import row_results
from cortex.jobs.runner.calls import LazyBody, explained, is_worth_repeating, json_of, serialise
from cortex.lib.errors import HTTPError, InputError
from cortex.lib.tensor.json_codec import write_json


class OneAtATime:
    """Each row is what the body of a request would be."""

    def __init__(self, api: Api, model: str | None, version: str | None, tries: int) -> None:
        self._api, self._model, self._version, self._tries = api, model, version, tries
        is_seldon = isinstance(api.spec.predictor.convention, SeldonSettings)
        self._takes_messages = is_seldon and api.spec.protocols.predict == "seldon"

    def run(self, rows: Rows, places: Sequence[int]) -> list[RowResult]:
        outcomes: dict[int, RowResult] = {}
        pending, job, first = places, rows.note.job, rows.note.first
        for tries_left in reversed(range(self._tries)):
            names = [f"{job}-row-{first + at}" for at in pending]
            requests = [
                RequestContext(
                    body=LazyBody(partial(rows.payload, at)),
                    id=name,
                    model=self._model,
                    version=self._version,
                    serialise=serialise,
                    serialise_chunk=write_json,
                )
                for at, name in zip(pending, names, strict=True)
            ]
            if self._takes_messages:
                from cortex.jobs.runner.seldon_rows import as_message

                requests = [as_message(each, rows, self._api.spec) for each in requests]
            failed: dict[int, tuple[str, HTTPError]] = {}
            for index, result in call_each(self._api.submit, requests):
                at, name = pending[index], names[index]
                try:
                    if isinstance(result, HTTPError):
                        raise result
                    outcomes[at] = json_of(result)
                except HTTPError as error:
                    failed[at] = name, error
            pending = [x for x in sorted(failed) if is_worth_repeating(failed[x][1]) and tries_left]
            for at in sorted(failed.keys() - pending):
                outcomes[at] = RowError(explained(failed[at][1], failed[at][0]))
        return [outcomes[at] for at in places]


class AsList:
    """A list that fails is halved until its bad rows are alone."""

    def __init__(self, api: Api, version: str | None, tries: int) -> None:
        self._api, self._version, self._tries = api, version, tries

    def run(self, rows: Rows, places: Sequence[int]) -> list[RowResult]:
        outcomes: dict[int, RowResult] = {}
        for at in places:
            try:
                rows.payload(at)
            except InputError as error:
                outcomes[at] = RowError(error.message)
        if readable := [at for at in places if at not in outcomes]:
            outcomes.update(zip(readable, self._halved(rows, readable), strict=True))
        return [outcomes[at] for at in places]

    def _halved(self, rows: Rows, places: list[int], tries: int = 1) -> Sequence[RowResult]:
        note = rows.note
        name = f"{note.job}-{note.index}"
        if len(places) < note.count:  # predictors name their files after it
            name += f"-{places[0]}-{places[-1]}"
        body = LazyBody(lambda: list(map(rows.payload, places)))
        context = RequestContext(
            body=body, id=name, version=self._version, serialise_chunk=write_json
        )
        context.serialise = partial(_one_for_each, len(places), context)
        try:
            result = call(self._api.submit, context)
            if type(result.value) is not list:
                return row_results(read_exact(json_of(result)), len(places))
        except HTTPError as error:
            is_worth_it = is_worth_repeating(error)
            if half := len(places) // 2:
                return [*self._halved(rows, places[:half]), *self._halved(rows, places[half:])]
            if is_worth_it and tries < self._tries:
                return self._halved(rows, places, tries + 1)
            return [RowError(explained(error, name))]
        finally:
            context.serialise = None  # it refers to the context, which holds the whole batch
        outcomes: list[RowResult] = result.value
        return outcomes


def _one_for_each(count: int, context: RequestContext, value: Any) -> Any:
    """Divide a returned value among the rows. A stream or response is left to be read first."""
    if type(value) is RawResponse or type(value) is Streamed:
        return value
    is_model_outputs = isinstance(value, list) and value is context.outputs
    return row_results(value, count, is_model_outputs=is_model_outputs)
