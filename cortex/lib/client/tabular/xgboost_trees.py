"""Reads the trees of an XGBoost model, and runs them with NumPy for a few rows at a time.

A call of XGBoost costs about 200 microseconds before it computes. Here all trees go down one level
in a step, and their leaves are added up in XGBoost's order and precision.
"""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from cortex.lib.client.tabular.fitted import TOLERANCE
from cortex.lib.tensor.signature import Array

_MAX_WORK = 24_000  # rows times trees times depth; XGBoost is faster at more
_MAX_TEXT_BYTES = 32 * 1024**2  # of the trees' JSON, which takes several times that to read
_MAX_MEMBERSHIPS = 4_000_000  # a column's categories times the splits on it
_LOGISTIC = ("binary:logistic", "reg:logistic")
_SOFTMAX = ("multi:softprob", "multi:softmax")
_IDENTITY = ("reg:squarederror", "reg:absoluteerror", "reg:pseudohubererror")
_MAX_EXPONENT = 88.7  # whose power still fits float32
_SAMPLE_ROWS = 64


class Learner(Struct):
    """Holds the parts of a model's JSON that are read here."""

    objective: str
    kind: str  # "gbtree", "dart" or "gblinear"
    width: int
    classes: int  # 0 unless there are several
    base_scores: list[float]
    categories: list[dict[str, Any]]  # for each column, if any has them
    trees: list[Raw]
    groups: list[int]  # the class or target of each tree
    iteration_starts: list[int]


class _Tree(Struct):
    left_children: list[int]
    right_children: list[int]
    split_indices: list[int]
    split_conditions: list[float | None]  # a leaf's value is here too
    default_left: list[int]
    categories: list[int]
    categories_nodes: list[int]
    categories_segments: list[int]
    categories_sizes: list[int]
    tree_param: dict[str, str]


def read_learner(booster: Any) -> Learner:
    """Return what a Booster says of itself. Its trees stay JSON text."""

    def members(text: bytes | Raw) -> dict[str, Raw]:
        return msgspec.json.decode(text, type=dict[str, Raw])

    def value(parent: dict[str, Raw], name: str, default: Any = None) -> Any:
        return msgspec.json.decode(parent[name]) if name in parent else default

    # JSON has no NaN, which XGBoost writes as the threshold of a split on categories.
    text = bytes(booster.save_raw("json")).replace(b"NaN,", b"0E0,").replace(b"NaN]", b"0E0]")
    learner = members(members(text)["learner"])
    outer = members(learner["gradient_booster"])
    model = members((members(outer["gbtree"]) if "gbtree" in outer else outer)["model"])
    parameters = value(learner, "learner_model_param")
    return Learner(
        value(learner, "objective")["name"],
        value(outer, "name"),
        int(parameters["num_feature"]),
        int(parameters["num_class"]),
        list(map(float, parameters["base_score"].strip("[]").split(","))),
        value(model, "cats", {}).get("enc", []),
        msgspec.json.decode(model["trees"], type=list[Raw]) if "trees" in model else [],
        value(model, "tree_info", []),
        value(model, "iteration_indptr", []),
    )


class Trees:
    """Holds the nodes of all trees in flat arrays. A leaf leads to itself.

    A node compares one number of a row with a threshold. The row has each column twice, with a
    missing value as minus and as plus infinity, so that a node chooses where one goes. After those
    it has a 0 or 1 for each split on categories.
    """

    def __init__(self, learner: Learner, trees: list[_Tree], counts: Mapping[int, int]) -> None:
        self._objective, width = learner.objective, learner.width
        sizes = [len(each.left_children) for each in trees]
        self._roots = np.cumsum([0, *sizes[:-1]])

        def joined(name: str, dtype: type = np.intp) -> Array:
            return np.concatenate([np.array(getattr(each, name), dtype) for each in trees])

        left, self._values = joined("left_children"), joined("split_conditions", np.float32)
        is_leaf, goes_right = left < 0, joined("default_left") == 0
        if (joined("right_children") != left + 1)[~is_leaf].any():
            raise ValueError
        self._left = np.where(is_leaf, np.arange(len(left)), left + self._roots.repeat(sizes))
        self._thresholds = np.where(is_leaf, np.float32("nan"), self._values)
        columns = joined("split_indices")
        self._places = np.where(is_leaf, 0, columns + width * goes_right)

        splits: dict[int, list[tuple[int, list[int]]]] = {}
        for root, tree in zip(self._roots.tolist(), trees, strict=True):
            spans = zip(tree.categories_segments, tree.categories_sizes, strict=True)
            for node, (start, size) in zip(tree.categories_nodes, spans, strict=True):
                split = root + node, tree.categories[start : start + size]
                splits.setdefault(int(columns[root + node]), []).append(split)
        # For each column: whether each category, and then a missing value, goes right at a split.
        self._memberships: dict[int, Array] = {}
        place = 2 * width
        for column, found in splits.items():
            if counts[column] * len(found) > _MAX_MEMBERSHIPS:
                raise ValueError
            self._memberships[column] = table = np.zeros((counts[column] + 1, len(found)), "f4")
            for at, (node, members) in enumerate(found):
                table[members, at], table[-1, at] = 1, goes_right[node]
                self._places[node], self._thresholds[node] = place + at, 0.5
            place += len(found)

        self._depth, level = 0, self._roots
        while len(level := self._left[level[~is_leaf[level]]]):
            self._depth, level = self._depth + 1, np.concatenate([level, level + 1])
        self._max_rows = _MAX_WORK // (len(trees) * max(self._depth, 1))
        groups = np.array(learner.groups[: len(trees)])
        self._roots = self._roots[groups.argsort(kind="stable")].reshape(groups.max() + 1, -1)
        self._base = np.array(learner.base_scores, np.float32)
        if self._objective in _LOGISTIC:
            self._base = -np.log((1 / self._base - 1).astype(np.float64)).astype(np.float32)

    @staticmethod
    def build(
        learner: Learner,
        iterations: int,
        counts: Mapping[int, int],
        own_scores: Callable[[Array], Array],
    ) -> "Trees | None":
        """Return the trees of the first `iterations`, or of all for 0, if they can run here.

        `counts` has the number of categories in each column that has them. The scores must be
        those of `own_scores` on a sample of rows.
        """
        texts = learner.trees[: learner.iteration_starts[iterations] if iterations else None]
        is_known = learner.objective in (*_LOGISTIC, *_SOFTMAX, *_IDENTITY)
        is_small = 0 < sum(map(len, texts)) <= _MAX_TEXT_BYTES
        if not (is_known and is_small and learner.kind == "gbtree"):
            return None
        parsed = [msgspec.json.decode(each, type=_Tree) for each in texts]
        if any(int(each.tree_param["size_leaf_vector"]) > 1 for each in parsed):
            return None
        try:
            trees = Trees(learner, parsed, counts)
        except (ValueError, LookupError):
            return None
        rows = trees._sample(learner.width, counts)
        got, expected = trees._scores(rows), own_scores(rows)
        is_same = got.shape == expected.shape and np.allclose(got, expected, 0, TOLERANCE / 2)
        return trees if is_same else None

    def scores(self, rows: Array) -> Array | None:
        """Return the predictions for float32 rows, or None if XGBoost itself should make them."""
        if not 0 < len(rows) <= self._max_rows or np.isinf(rows).any():
            return None
        scores = self._scores(rows)
        if self._objective in _IDENTITY:
            return scores
        # The last bit of an exponential may differ, which must not decide a label.
        if self._objective in _LOGISTIC:
            return None if np.abs(scores - 0.5).min() < TOLERANCE else scores
        is_near_top = scores >= scores.max(1, keepdims=True) - TOLERANCE
        return scores if np.count_nonzero(is_near_top) == len(rows) else None

    def _scores(self, rows: Array) -> Array:
        parts = [np.fmax(rows, -np.inf), np.fmin(rows, np.inf)]
        for column, table in self._memberships.items():
            parts.append(table[np.fmax(rows[:, column], -1).astype(np.intp)])
        numbers = np.concatenate(parts, axis=1)
        nodes, starts = self._roots[None], None
        if len(rows) > 1:
            starts = np.arange(0, numbers.size, numbers.shape[1]).reshape(-1, 1, 1)
            nodes = nodes.repeat(len(rows), 0)
        for _ in range(self._depth):
            places = self._places.take(nodes)
            given = numbers.take(places if starts is None else places + starts)
            nodes = self._left.take(nodes) + (given >= self._thresholds.take(nodes))
        leaves = self._values.take(nodes)
        leaves[..., 0] += self._base
        margins: Array = np.add.accumulate(leaves, axis=2)[..., -1]
        if self._objective in _SOFTMAX:
            powers = _exp(margins - margins.max(1, keepdims=True))
            powers /= powers.sum(1, np.float64, keepdims=True).astype(np.float32)
            return powers
        scores: Array = margins[:, 0] if margins.shape[1] == 1 else margins
        if self._objective in _LOGISTIC:
            scores = 1 / (_exp(np.minimum(-scores, _MAX_EXPONENT)) + 1)
        return scores

    def _sample(self, width: int, counts: Mapping[int, int]) -> Array:
        """Return rows whose numbers are thresholds of the trees, or lie just under one."""
        random = np.random.default_rng(0)
        rows = np.zeros((_SAMPLE_ROWS, width), np.float32)
        is_split = ~np.isnan(self._thresholds) & (self._places < 2 * width)
        columns, thresholds = self._places[is_split] % width, self._thresholds[is_split]
        for column in np.unique(columns):
            rows[:, column] = random.choice(thresholds[columns == column], _SAMPLE_ROWS)
        rows = np.where(random.random(rows.shape) < 0.5, rows, np.nextafter(rows, -np.inf))
        for column, count in counts.items():
            rows[:, column] = random.integers(count, size=_SAMPLE_ROWS)
        rows[random.random(rows.shape) < 0.1] = np.nan
        return rows


def _exp(numbers: Array) -> Array:
    """Return exponentials in float32, rounded as C's are. NumPy's own may be some bits off."""
    return np.exp(numbers, dtype=np.float64).astype(np.float32)
