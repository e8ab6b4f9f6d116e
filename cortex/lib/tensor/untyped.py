"""Defines the kinds of untyped input, whose cells reach the model as the caller sent them.

Such an input is a `TensorType` with the dtype `arrays.ANY`, and its `name` is one of `Untyped`.
A signature shows that name to callers as the input's type.
"""

from typing import Final

from msgspec import Struct


class Untyped:
    """Holds the name of each kind of untyped input, which says what one of its cells is."""

    ANY: Final = "any"  # Nothing is known. In CSV, the column's cells show its type.
    CATEGORY: Final = "category"  # A single value. In CSV it is text, even if it is like 1234.
    DATETIME: Final = "datetime"  # ISO 8601 text, which the model's runtime parses.
    BINARY: Final = "binary"  # Bytes, or base64 text that the model's runtime decodes.
    LIST: Final = "list"  # A list. In CSV and in tensors it is JSON text.
    OBJECT: Final = "object"  # A dict, written likewise. An only input takes whole records.
    ROW: Final = "row"  # A whole row in any form, for a model that does not record its columns.


MAY_HOLD_LISTS = (Untyped.LIST, Untyped.ANY, Untyped.ROW)  # a list may be one cell, not an axis
TAKES_RECORDS = (Untyped.OBJECT, Untyped.ROW)  # as a model's only input, it gets whole records


class CellRule(Struct, frozen=True):
    """Describes the cells of one kind of untyped input."""

    expected: str  # the words for a cell, in an error
    refused: set[type]
    example: object
    schema: dict[str, object]  # JSON Schema


_SCALARS: set[type] = {str, int, float, bool}


def _single_value(example: str, **schema: object) -> CellRule:
    return CellRule("a single value", {list, dict}, example, schema)


CELL_RULES: dict[str, CellRule] = {
    Untyped.ANY: CellRule("any value", set(), 0, {}),
    Untyped.CATEGORY: _single_value("text", type=["string", "number", "boolean"]),
    Untyped.DATETIME: _single_value(
        "2024-01-31T12:00:00", type="string", description="A date, or a date and time, in ISO 8601"
    ),
    Untyped.BINARY: _single_value("dGV4dA==", type="string", contentEncoding="base64"),
    Untyped.LIST: CellRule("a list", _SCALARS | {dict}, [], {"type": "array"}),
    Untyped.OBJECT: CellRule("an object", _SCALARS | {list}, {}, {"type": "object"}),
    Untyped.ROW: CellRule("any value", set(), 0, {}),
}
