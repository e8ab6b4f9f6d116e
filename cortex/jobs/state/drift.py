"""Stores the counts that each batch has in the bins of a reference, and adds them up for a job."""

from msgspec import Struct

from cortex.jobs.state.jobs import Job
from cortex.lib.drift.report import Counts, DriftReport, Profile, compare

MAX_BATCHES = 200  # that are read for the report, from all over the input


class BatchDrift(Struct, frozen=True):
    """Holds the counts of a sample of one batch's rows."""

    profile: Profile
    counts: list[Counts]
    rows: int  # in the sample
    weight: float  # how many of the batch's rows each of those stands for


def store_batch(job: Job, index: int, drift: BatchDrift) -> None:
    """Store one batch's counts. Raises StorageError."""
    (job.folder / "drift").put(index, drift)


def store_report(job: Job) -> None:
    """Add up the batches' counts, once all are done. Raises StorageError."""
    folder = job.folder / "drift"
    names = sorted(folder.names(), key=int)
    count = min(len(names), MAX_BATCHES)
    read = (folder.get(names[at * len(names) // count], BatchDrift) for at in range(count))
    if not (batches := list(filter(None, read))):
        return
    profile = batches[0].profile
    sizes = list(map(len, batches[0].counts))
    batches = [each for each in batches if list(map(len, each.counts)) == sizes]
    rows = sum(each.rows for each in batches)
    # The counts keep the size of the sample, which is what the tests' certainty rests on.
    scale = rows / (sum(each.rows * each.weight for each in batches) or 1)
    counts = [
        [scale * sum(x.weight * x.counts[column][at] for x in batches) for at in range(size)]
        for column, size in enumerate(sizes)
    ]
    job.folder.put("drift.json", compare(profile, counts, rows, "rows"))


def stored_report(job: Job) -> DriftReport | None:
    """Return the report of a job that has ended, if its API has a reference."""
    return job.folder.get("drift.json", DriftReport)
