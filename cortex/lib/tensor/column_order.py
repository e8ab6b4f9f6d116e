"""Holds the data frames that feed one input to one order of their columns."""

from typing import Any

from cortex.lib.tensor.arrays import Misfit
from cortex.lib.tensor.signature import Shape
from cortex.lib.wording import listing

MAX_ORDERS = 1024  # sets of column names that are remembered for one input


class ColumnOrder:
    """Remembers the order in which named columns first came, and refuses any other.

    A tensor has no names, so a frame feeds it by position. One that is made from a request has its
    columns in the order of the caller's keys, which must not change the answer.
    """

    def __init__(self, shape: Shape | None) -> None:
        self._width = shape[-1] if shape else None
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}  # setdefault is one step

    def check(self, value: Any) -> None:
        """Raise Misfit if a pandas value, or one in a list, has its names in a new order."""
        for each in value if type(value) is list else (value,):
            if len(names := self._names(each)) > 1:
                has_room = len(self._orders) < MAX_ORDERS
                look_up = self._orders.setdefault if has_room else self._orders.get
                if (first := look_up(frozenset(names), names)) != names:
                    raise Misfit(
                        f"its columns are {listing(names)}, and earlier were {listing(first)}; "
                        "the model takes them by position, so the predictor must put them in the "
                        "model's order, as frame[COLUMNS] does"
                    )

    def _names(self, value: Any) -> tuple[str, ...]:
        """Return the names of a frame's columns, or those of a series that is one row."""
        if not hasattr(value, "iloc") or (value.ndim == 1 and len(value) != self._width):
            return ()
        names = tuple(value.keys())
        return names if all(isinstance(name, str) for name in names) else ()
