"""Loads the reference that an API's traffic is compared with, and fits it to a model's inputs."""

import csv
import hashlib
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from cortex.config.spec import ApiSpec
from cortex.lib.client.model import Model, why_unbatched
from cortex.lib.drift.cells import MAX_SCORES, PREDICTION, predicted_cells, sample
from cortex.lib.drift.files import Columns, read_bytes, read_columns
from cortex.lib.drift.reference import Cells, Reference
from cortex.lib.drift.report import Profile
from cortex.lib.errors import BadInput
from cortex.lib.log import logger
from cortex.lib.table.csv_body import MAX_CELLS, CsvBody
from cortex.lib.tensor.arrays import ConversionError
from cortex.lib.tensor.json_codec import write_json
from cortex.lib.tensor.names import match_keys
from cortex.lib.tensor.signature import Field, TensorType
from cortex.lib.tensor.tables import is_column, takes_objects
from cortex.lib.wording import listing, one_line, quote, redact

MAX_PREDICTED_ROWS = 500  # of a reference, that a model is run on as it loads
_ROWS_IN_A_RUN = 25


class LoadedReference(Struct, frozen=True):
    """Holds a reference that is ready for use, or with no `bins` says why it is not."""

    profile: Profile
    bins: Reference | None = None
    key: str = PREDICTION  # the entry of a result that is the prediction
    matrix: str | None = None  # the input of a model that takes all columns in one

    def cells_of(self, payload: Any, most: int) -> Cells:
        """Return the cells in a predictor's payload, or in a model's inputs by name."""
        if self.bins is None:
            return {}
        try:
            return self.bins.cells_of(payload[self.matrix] if self.matrix else payload, most)
        except Exception:  # A payload may be any object, and need not be a table.
            return {}


def load_reference(
    spec: ApiSpec, paths: Sequence[Path], name: str, version: str | None, model: Model | None
) -> LoadedReference:
    """Load the reference for a model with no code, or with None for a predictor.

    A reference that cannot be used is logged, and does not keep its version from serving.
    """
    file, key = paths[0].name, spec.tracker.key if spec.tracker else None
    matrix = problem = None
    try:
        types = [field.type for field in model.signature.inputs] if model else []
        known = {x for kind in types if isinstance(kind, TensorType) for x in kind.categories}
        columns = read_columns(data := read_bytes(paths), paths[0].suffix, known)
        if model is None:
            predictions = columns.pop(key if key in columns else PREDICTION, ())
            bins = Reference(columns)
        else:
            output = _predicted_output(model, key)
            columns, bins, matrix = _fit_to_inputs(columns, model)
            key, predictions = output.name if output else None, ()
            try:
                predictions = _predict(model, columns, output) if output else ()
            except BadInput as error:
                problem = f"the prediction is not compared, as the model fails on {file}: {error}"
        bins.set_predictions(predictions)
        if all(each.is_prediction for each in bins.columns):
            raise BadInput("it has no column of numbers or texts")
    except Exception as error:  # Whatever the file holds, the version is to serve.
        logger.warning("%s: drift is not measured: %s: %s", name, file, error)
        return LoadedReference(
            Profile(name, version, file, problem=f"{file}: {redact(str(error))}")
        )
    if problem:
        logger.warning("%s: %s", name, problem)
    logger.info("the traffic of %s is compared with %s", name, file)
    profile = Profile(name, version, file, hashlib.sha256(data).hexdigest(), bins.columns, problem)
    return LoadedReference(profile, bins, key or PREDICTION, matrix)


def _fit_to_inputs(columns: Columns, model: Model) -> tuple[Columns, Reference, str | None]:
    """Return the columns that a model takes, their bins, and any input that takes them all."""
    inputs, order = model.signature.inputs, model.binder.columns
    if order and list(columns) == list(map(str, range(len(order)))):  # It has no header.
        columns = dict(zip(order, columns.values(), strict=True))
    fields = {field.name: field for field in inputs}
    main = [field for field in inputs if field.required] or list(inputs)
    sole = main[0] if len(main) == 1 and not order else None
    try:
        matched = {key: fields[name] for name, key in match_keys(columns, fields).items()}
    except ConversionError as error:
        raise BadInput(error.problem) from None
    if sole and not (matched and (is_column(sole.type) or sole.type.name == "string")):
        labels = {PREDICTION, *(field.name for field in model.signature.outputs)}
        columns = {name: cells for name, cells in columns.items() if name not in labels}
        matched = dict.fromkeys(_columns_of_matrix(columns, sole), sole)
    elif matched:
        sole = None
    else:
        raise BadInput(
            f"it has the columns {listing(columns)}, and the model takes {listing(fields)}"
        )
    taken = {
        name: _filled(columns[name], model.binder.fills[x.name]) for name, x in matched.items()
    }
    texts = [name for name, field in matched.items() if field.type.name == "string"]
    return taken, Reference(taken, texts), sole.name if sole else None


def _columns_of_matrix(columns: Columns, sole: Field) -> list[str]:
    """Return the columns that go to a model's only input, in their order."""
    shape = (sole.type.shape if isinstance(sole.type, TensorType) else None) or ()
    if len(shape) > 2:
        raise BadInput(
            f"the model's input {quote(sole.name)} is no table, as it has {len(shape)} axes"
        )
    width = 1 if is_column(sole.type) else shape[-1] if shape else None
    if takes_objects([sole]) or not isinstance(width, int) or width == len(columns):
        return list(columns)
    if names := Reference(columns).names_for(width):
        return names
    raise BadInput(
        f"the model takes {width} columns by position, and it has {len(columns)}: "
        f"{listing(columns)}; keep only the model's, in their order"
    )


def _filled(cells: Sequence[Any], fill: object) -> Sequence[Any]:
    """Put in a column's gaps what `missing_values` puts in a request's."""
    is_value = isinstance(fill, str | int | float) and fill == fill
    return [fill if cell is None else cell for cell in cells] if is_value else cells


def _predicted_output(model: Model, key: str | None) -> Field | None:
    """Return the tracked output, or else the first with a value or a few scores for each row."""

    def is_small(field: Field) -> bool:
        if not isinstance(field.type, TensorType):
            return False
        inner = (field.type.shape or ())[1:]
        return len(inner) < 2 and all(not isinstance(x, int) or x <= MAX_SCORES for x in inner)

    outputs = [] if model.task else list(filter(is_small, model.signature.outputs))
    return next((field for field in outputs if key in (None, field.name)), None)


def _predict(model: Model, columns: Mapping[str, Sequence[Any]], output: Field) -> list[Any]:
    """Return a model's predictions for a sample of the rows, but none for those that it refuses."""
    rows = sample(list(zip(*columns.values(), strict=True)), MAX_PREDICTED_ROWS)
    size = 1 if why_unbatched(model, needs_proof=True) else _ROWS_IN_A_RUN
    at, errors = model.signature.outputs.index(output), list[Exception]()

    def run(part: Sequence[Sequence[Any]]) -> list[Any]:
        try:
            outputs = model.run(model.binder.bind(_as_csv([list(columns), *part])).values)
            return predicted_cells(outputs[at], output.name, len(part))
        except Exception as error:  # A model's library may raise anything.
            errors[:] = [error]
        return [cell for row in part if part[1:] for cell in run([row])]

    cells = [
        cell for start in range(0, len(rows), size) for cell in run(rows[start : start + size])
    ]
    if errors and 2 * len(cells) < len(rows):
        raise BadInput(one_line(redact(str(errors[0]))))
    return cells


def _as_csv(rows: Sequence[Sequence[Any]]) -> CsvBody:
    """Return a header and rows as a request's CSV, whose cells take the types of the inputs."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(
        [write_json(x).decode() if isinstance(x, list | dict) else x for x in row] for row in rows
    )
    return CsvBody(text.getvalue(), True, MAX_CELLS)
