"""Translates `POST /invocations`, the route of MLflow's scoring server and of SageMaker."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from cortex.core.api import Api
from cortex.core.bodies import CSV, NOT_JSON, HttpBody, ValueBody, count_inflated
from cortex.core.context import RawResponse
from cortex.core.http import (
    JSON,
    MAX_FIELDS,
    HttpRequest,
    Reply,
    parse_fields,
    raw_reply,
    set_call,
)
from cortex.core.payloads.records import fields_by_key
from cortex.core.payloads.schemas import schema_of
from cortex.core.predictor.base import Predictor
from cortex.lib.errors import InputError, TooLarge, UnwritableResult
from cortex.lib.mappings import MultiValues
from cortex.lib.table.csv_body import MAX_CELLS, CsvBody
from cortex.lib.table.csv_layout import has_typed_cell
from cortex.lib.tensor.arrays import ANY, BYTES
from cortex.lib.tensor.csv_cells import typed_rows
from cortex.lib.tensor.json_codec import TensorReader, read_json, text_or_base64, write_json
from cortex.lib.tensor.results import ModelOutputs, to_records
from cortex.lib.tensor.signature import TensorType
from cortex.lib.tensor.tables import (
    AS_SENT,
    RECORDS,
    SPLIT,
    Table,
    WithParams,
    read_split,
    takes_objects,
)
from cortex.lib.tensor.untyped import Untyped
from cortex.lib.wording import listing, quote

_FORMS = (SPLIT, RECORDS, "instances", "inputs")
_TABLE_FORMS = (SPLIT, RECORDS, CSV)
# An object with one of these keys is the data itself, as for a chat, and its reply has no wrapper.
_BARE, _BARE_KEYS = "bare", frozenset({"messages", "prompt", "input"})
_AS_TEXT = TensorType(Untyped.CATEGORY, ANY, None)  # its CSV cells stay text


def decode(http: HttpRequest, api: Api) -> None:
    """Prepare a call of the predictor."""
    spec, body = api.spec, HttpBody(http.data, http.headers, api.spec)
    count_inflated(http, body.raw)
    set_call(http, spec, body, write_json)
    if spec.http.query_chooses_model:
        http.model, http.version = http.query.get("model"), http.query.get("version")
    form, value, params = _read(body)
    predictor, is_one_row = api.predictor_for(http.model, http.version), False
    if form and predictor.has_code:
        if form in _TABLE_FORMS:
            value = _rows(form, value, predictor)
        is_one_row = form != _BARE and _is_row_for_record(value, predictor)
        if is_one_row:
            (value,) = value
        http.body = ValueBody(value)
        http.query = _with_params(http.query_string, params)
    elif form:
        http.body = _ModelBody(value, form, params)
    as_csv = _prefers_csv(http.headers.get("accept", ""))
    http.serialise = partial(_reply, form, is_one_row, as_csv)


def _read(body: HttpBody) -> tuple[str, Any, Mapping[str, Any]]:
    """Return a request's form, its data and its params. The form is "" if it is not MLflow's."""
    if (text := body.csv()) is not None:
        return CSV, text, {}
    if (given := body.json()) is NOT_JSON or not isinstance(given, dict):
        return "", None, {}
    if not (forms := [form for form in _FORMS if form in given]):
        return "" if _BARE_KEYS.isdisjoint(given) else _BARE, given, {}
    if len(forms) > 1:
        raise InputError(f"expected one of {listing(_FORMS)}, got {listing(forms)}")
    if not isinstance(params := given.get("params"), dict | None):
        raise InputError(f'"params": expected an object, got {quote(params)}')
    return forms[0], given[forms[0]], params or {}


def _with_params(query_string: str, params: Mapping[str, Any]) -> MultiValues[str]:
    """Return a request's query with its params added, as text."""
    if len(params) > MAX_FIELDS:
        raise TooLarge(f'"params" has at most {MAX_FIELDS} keys')
    try:
        pairs = [(key, _as_text(value)) for key, value in params.items()]
    except UnwritableResult:
        raise InputError('"params" is nested too deeply') from None
    return MultiValues([*parse_fields(query_string).multi_items(), *pairs])


def _as_text(value: object) -> str:
    return value if type(value) is str else write_json(value).decode()


class _ModelBody(ValueBody):
    """Gives a model with no code the data of a request, and any params."""

    form: str
    params: Mapping[str, Any]

    def tensors(self, reader: TensorReader) -> Any:
        value, params = self.value, self.params
        if self.form in (SPLIT, RECORDS):
            value = {self.form: value}
        elif self.form == _BARE and not takes_objects(reader.inputs) and "params" not in value:
            names = {field.name for field in reader.inputs}
            params = {key: x for key, x in value.items() if key not in names}
        return WithParams(value, params) if params else value


def _rows(form: str, value: Any, predictor: Predictor) -> Any:
    """Return a table for a predictor with code: records, or lists if its columns have no names."""
    if form == RECORDS:
        return value
    table = read_split(value) if form == SPLIT else _read_csv(value, predictor)
    if table.names is None:
        return table.rows
    table.check_names()
    return [dict(zip(table.names, row, strict=True)) for row in table.rows]


def _read_csv(body: CsvBody, predictor: Predictor) -> Table:
    """Read CSV, with the types that its cells show, but as text for a field that takes text."""
    columns = predictor.columns
    table = body.split(None, lambda x: bool(fields_by_key(x, columns)) or not has_typed_cell(x))
    names = table.names or [""] * len(table.rows[0])
    fields = fields_by_key(names, columns)
    texts = {name for name, field in fields.items() if "string" in columns[field].types}
    kinds = [_AS_TEXT if name in texts else AS_SENT for name in names]
    return Table(table.names, typed_rows(table, kinds))


def _is_row_for_record(value: Any, predictor: Predictor) -> bool:
    """Tell whether a value is a list of one row, for a predictor that takes a single record."""
    if not (type(value) is list and predictor.columns) or _is_list(predictor.annotations.payload):
        return False
    if len(value) != 1:
        raise InputError(f"the predictor takes one row in each request, and got {len(value)}")
    return True


@lru_cache(maxsize=64)
def _is_list(annotation: Any) -> bool:
    return (schema := schema_of(annotation)) is not None and schema.is_list()


@lru_cache(maxsize=64)
def _prefers_csv(accept: str) -> bool:
    return parse_accept_header(accept, MIMEAccept).best_match([JSON, CSV]) == CSV


def _reply(form: str, is_one_row: bool, as_csv: bool, result: Any) -> Reply:
    if type(result) is RawResponse:
        return raw_reply(result)
    if type(result) is ModelOutputs:
        result = _predictions(result, is_table=as_csv or form in _TABLE_FORMS)
    elif hasattr(result, "columns") and hasattr(result, "to_dict"):  # a pandas frame
        result = result.to_dict("records")
    result = [result] if is_one_row else result
    if as_csv:
        return Reply(200, _write_csv(result), f"{CSV}; charset=utf-8")
    return Reply(200, write_json(result if form == _BARE else {"predictions": result}))


def _predictions(outputs: ModelOutputs, *, is_table: bool) -> Any:
    """Return a model's outputs in the form that its own `predict` method gives.

    A model with no such method, such as an ONNX graph, answers a table with records, as in MLflow.
    """
    for field in outputs.fields:
        if type(field.type) is TensorType and field.type.dtype is BYTES:
            outputs[field.name] = text_or_base64(field.name, outputs[field.name])
    first = next(iter(outputs.values()))
    form = outputs.form or ("records" if is_table else "named")
    if form == "first":
        return first
    if form == "records" and (isinstance(first, list) or np.ndim(first)):
        return to_records(outputs, outputs.signature, len(first))
    return dict(outputs)


def _write_csv(result: Any) -> bytes:
    """Return a line for each row of a result, with no header, as SageMaker joins them."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in _csv_rows(read_json(write_json(result))):
        writer.writerow(None if cell is None else _as_text(cell) for cell in cells)
    return text.getvalue().encode()


def _csv_rows(result: Any) -> Iterator[Sequence[Any]]:
    """Yield the cells of each row of a result in JSON's types. A key always has the same place."""
    rows = result if isinstance(result, list) else [result]
    keys = list(dict.fromkeys(key for row in rows if isinstance(row, dict) for key in row))
    if len(keys) * len(rows) > MAX_CELLS and any(
        len(x) < len(keys) for x in rows if type(x) is dict
    ):
        raise UnwritableResult("the result's rows have too many different keys for CSV")
    for row in rows:
        if isinstance(row, dict):
            yield [row.get(key) for key in keys]
        else:
            yield row if isinstance(row, list) else [row]
