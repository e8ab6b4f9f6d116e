"""The `cortex` command, with its state in one folder, and the results that a job leaves."""

import json
import os
import sys
from pathlib import Path

CORTEX = str(Path(sys.executable).with_name("cortex"))


def environment(folder):
    kept = {name: x for name, x in os.environ.items() if not name.startswith("CORTEX_")}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    return kept | {
        "CORTEX_STATE_DIR": str(folder / "state"),
        "CORTEX_CACHE_DIR": str(folder / "cache"),
        "CORTEX_STATSD": "127.0.0.1:9",
        "ORT_DISABLE_TELEMETRY": "1",
    }


def results_in(folder):
    for path in sorted(folder.glob("results*.jsonl")):
        with path.open() as file:
            yield from map(json.loads, file)
