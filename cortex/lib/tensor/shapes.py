"""Which shape an input is given. Axes are added, but values never move between axes."""

import math
from functools import lru_cache

from cortex.lib.tensor.signature import Shape

Sizes = tuple[int, ...]


def fits(got: Sizes, declared: Shape) -> bool:
    return len(got) == len(declared) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(got, declared, strict=True)
    )


@lru_cache(maxsize=1024)
def fit(got: Sizes, declared: Shape, *, rows: bool = False, fold: bool = False) -> Sizes | None:
    """The shape to feed, or None.

    `rows` says that the first axis counts records, so that it stays first. `fold` lets a flat
    list fill a shape with at most one size left to infer, as Cortex did.
    """
    ones = (1,) * (len(declared) - len(got))
    candidates = [(got[0], *ones, *got[1:]) if rows else ones + got]
    if len(got) == 1 and declared[1:] == (1,):
        candidates.append((*got, 1))  # a column
    if got[-1:] == (0,) and ones:
        # JSON cannot say what lies inside an empty list.
        inner = tuple(size if isinstance(size, int) else 0 for size in declared[len(got) :])
        candidates.insert(0, got + inner)
    if fold and len(got) == 1 and not rows:
        candidates.extend(_folded(got[0], declared))
    return next((shape for shape in candidates if fits(shape, declared)), None)


def _folded(count: int, declared: Shape) -> list[Sizes]:
    fixed = math.prod(size for size in declared if isinstance(size, int))
    if not fixed or count % fixed:
        return []
    if count > fixed and sum(not isinstance(size, int) for size in declared) != 1:
        return []
    return [tuple(size if isinstance(size, int) else count // fixed for size in declared)]


def mismatch(got: Sizes, declared: Shape) -> str:
    hint = ""
    if len(got) >= 3:
        if fit((*got[:-3], got[-1], *got[-3:-1]), declared):
            hint = "; the channels may need to come first"
        elif fit((*got[:-3], *got[-2:], got[-3]), declared):
            hint = "; the channels may need to come last"
    return f"expected shape {show(declared)}, got {show(got)}{hint}"


def show(shape: Shape) -> str:
    return f"[{', '.join('any' if size is None else str(size) for size in shape)}]"
