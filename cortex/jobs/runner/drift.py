"""Puts a sample of a batch's rows into the bins of the API's reference."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cortex.core.references import LoadedReference
from cortex.jobs.inputs.rows import Rows
from cortex.jobs.runner.model_inputs import InputBuilder
from cortex.jobs.state.drift import BatchDrift
from cortex.lib.drift.cells import predicted_cells, sample
from cortex.lib.drift.report import count_bins
from cortex.lib.errors import InputError
from cortex.lib.tensor.json_codec import read_json

MAX_ROWS = 500  # of each batch


def batch_drift(
    reference: LoadedReference, rows: Rows, lines: bytes, builder: InputBuilder | None
) -> BatchDrift:
    """Count a whole batch, given its result lines. `builder` is that of a model with no code."""
    count, binned = rows.header.count, []
    if reference.bins:
        positions, results = sample(range(count), MAX_ROWS), lines.split(b"\n")

        def predicted(at: int) -> Sequence[Any]:
            with suppress(InputError, KeyError):  # The row has failed, or its result is too deep.
                return predicted_cells([read_json(results[at])["result"]], reference.key, 1)
            return ()

        payloads = {}
        if builder:
            inputs = builder.build(rows, positions)
            readable = np.delete(np.arange(len(positions)), list(inputs.problems))
            with suppress(InputError):
                cells = reference.cells_of(builder.arrays(inputs, readable), MAX_ROWS)
                payloads = {
                    positions[index]: {name: column[at : at + 1] for name, column in cells.items()}
                    for at, index in enumerate(readable)
                }
        else:
            for at in positions:
                with suppress(InputError):
                    payloads[at] = reference.cells_of(rows.payload(at), 1)
        requests = [(cells, predicted(at)) for at, cells in payloads.items()]
        binned = [row for each in reference.bins.bin_rows(requests) for row in each]
    counts = count_bins(reference.profile, binned)
    return BatchDrift(reference.profile, counts, len(binned), max(count / MAX_ROWS, 1))
