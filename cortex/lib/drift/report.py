"""Says which columns have drifted, from the counts of their bins in the reference and in use."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from cortex.lib.drift.measure import MEASURE, distance, p_value
from cortex.lib.wording import listing

MIN_ROWS = 100
MIN_DISTANCE = 0.1  # A smaller difference is no drift, however certain it is.
# The chance of a false alarm that all the tests of one report share.
FALSE_ALARM_RATE = 0.005
_TESTS_OF_A_COLUMN = 3

Status = Literal["ok", "drifted", "too few requests", "no reference", "unusable reference"]
Counts = list[float]  # one for each of a column's bins, and then the unseen and the missing values


class ColumnProfile(Struct, frozen=True):
    """Holds one column's histogram in the reference. It is stored with a job's counts."""

    name: str
    labels: list[str]  # In a column of categories, the last bin has the rare ones.
    counts: list[int]
    missing: int
    # How many categories occur only once. It estimates how many rows of another sample from the
    # same source would have a category that the reference lacks.
    singletons: int = 0
    is_prediction: bool = False


class Profile(Struct, frozen=True):
    """Describes a reference, and the model version that it is for."""

    model: str
    version: str | None
    file: str
    digest: str = ""  # of the file
    columns: list[ColumnProfile] = []
    problem: str | None = None  # why the file, or the prediction, cannot be used


class Shares(Struct, frozen=True):
    """Holds the share of the rows that something has, in the reference and in use."""

    reference: float
    recent: float


class Bin(Shares, frozen=True):
    """Is one bar of a column's two histograms."""

    label: str


class ColumnReport(Struct, frozen=True):
    """Says how one column differs from the reference."""

    score: float | None  # None until there are enough rows
    drifted: bool
    reasons: list[str]
    p_value: float | None
    missing: Shares
    unseen: float  # the share of its values that are categories which the reference lacks
    histogram: list[Bin]


class DriftReport(Struct, frozen=True, kw_only=True):
    """Is the body of `GET /drift`, and the `drift` of a job's status."""

    status: Status
    message: str
    model: str
    version: str | None = None
    reference: str | None = None
    measure: str = MEASURE
    rows: int = 0
    features: dict[str, ColumnReport] = {}
    prediction: ColumnReport | None = None
    not_sent: list[str] = []  # the reference's columns that no row has had

    def scored(self) -> list[tuple[str, str, ColumnReport]]:
        """Return the name, the kind and the report of each column that has a score."""
        columns = [(name, "input", each) for name, each in self.features.items()]
        columns += [("prediction", "prediction", self.prediction)] if self.prediction else []
        return [each for each in columns if each[2].score is not None]


def no_reference(model: str) -> DriftReport:
    """Return the report for a model that has no reference."""
    advice = (
        "put a sample of the training data in reference.csv: "
        "in a version's folder, or beside cortex.yaml and then restart"
    )
    return DriftReport(status="no reference", message=advice, model=model)


def compare(profile: Profile, counts: Sequence[Counts], rows: int, unit: str) -> DriftReport:
    """Return the report for the counts of so many rows, which come from "requests" or "rows"."""
    pairs = list(zip(profile.columns, counts, strict=True))
    sent = [(column, recent) for column, recent in pairs if any(recent) or not rows]
    limit = FALSE_ALARM_RATE / (_TESTS_OF_A_COLUMN * max(len(sent), 1))
    reports = [(column, _compare_column(column, recent, limit)) for column, recent in sent]
    not_sent = [x.name for x, recent in pairs if rows and not any(recent) and not x.is_prediction]
    features = {column.name: each for column, each in reports if not column.is_prediction}
    status: Status
    if not features:
        status = "unusable reference"
        message = profile.problem or f"the {unit} have none of the columns of {profile.file}"
    elif all(each.score is None for each in features.values()):
        read = round(max(sum(recent) for _, recent in sent))
        status, message = "too few requests", f"too few {unit}: {read} of the {MIN_ROWS} needed"
    elif named := [
        f"{'the prediction' if column.is_prediction else column.name} ({', '.join(each.reasons)})"
        for column, each in reports
        if each.drifted
    ]:
        more = f" and {len(named) - 10} more" if named[10:] else ""
        status, message = "drifted", f"drifted: {', '.join(named[:10])}{more}"
    else:
        status, message = "ok", f"no column has drifted from {profile.file}"
        message += f"; the {unit} lack {listing(not_sent)}" if not_sent else ""
    return DriftReport(
        status=status,
        message=f"{message}; {profile.problem}" if features and profile.problem else message,
        model=profile.model,
        version=profile.version,
        reference=profile.file,
        rows=rows,
        features=features,
        prediction=next((each for column, each in reports if column.is_prediction), None),
        not_sent=not_sent,
    )


def _compare_column(column: ColumnProfile, counts: Counts, limit: float) -> ColumnReport:
    *recent, unseen, missing = counts
    recent[-1] += unseen  # A sample lacks rare categories by chance, so those are one bin.
    known, present = sum(column.counts), sum(recent)
    gaps = [column.missing, known], [missing, present]
    new = [column.singletons, known - column.singletons], [unseen, present - unseen]

    def differs(one: Sequence[float], other: Sequence[float]) -> bool:
        return distance(one, other) >= MIN_DISTANCE and p_value(one, other) < limit

    def has_risen(one: Sequence[float], other: Sequence[float]) -> bool:
        return _share(other[0], sum(other)) > _share(one[0], sum(one)) and differs(one, other)

    is_known = round(present + missing) >= MIN_ROWS
    found = {
        "distribution": is_known and differs(column.counts, recent),
        "missing values": is_known and has_risen(*gaps),
        "unseen categories": is_known and has_risen(*new),
    }
    return ColumnReport(
        score=distance(column.counts, recent) if is_known else None,
        drifted=any(found.values()),
        reasons=[reason for reason, is_found in found.items() if is_found],
        p_value=p_value(column.counts, recent) if is_known else None,
        missing=Shares(*(_share(each[0], sum(each)) for each in gaps)),
        unseen=_share(unseen, present),
        histogram=[
            Bin(_share(before, known), _share(now, present), label)
            for label, before, now in zip(column.labels, column.counts, recent, strict=True)
        ],
    )


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def count_bins(profile: Profile, rows: Sequence[bytes]) -> list[Counts]:
    """Return each column's counts, for rows that have a byte with a bin's number for each."""
    joined, width = b"".join(rows), len(profile.columns)
    return [
        list(map(joined[at::width].count, range(len(column.counts) + 2)))
        for at, column in enumerate(profile.columns)
    ]
