"""The keeper's state, as metrics. Every label's value comes from storage, and none from callers."""

from collections import Counter
from time import monotonic

from cortex.lib.lifecycle.keeper import Keeper
from cortex.lib.metrics.samples import Family, Snapshot, gauge

_STATES = ("serving", "failed")  # these are always given, so that an alert sees them rise
_HELP = {
    "cortex_model_version": 'The number of the version that "latest" means.',
    "cortex_model_versions": "Versions in each state of GET /models.",
    "cortex_rollout_compared": "Requests that both versions have run.",
    "cortex_rollout_agreement": "The share of them on which they agreed.",
    "cortex_rollout_largest_difference": "Between any two of their numbers.",
    "cortex_rollout_requests": "Requests that each side has had in this rollout.",
    "cortex_rollout_errors": "Those of them that failed.",
    "cortex_rollout_latency_seconds": "The mean time of the others.",
}


def figures(keeper: Keeper, events: Counter[tuple[str, str]]) -> Snapshot:
    snapshot = {name: Family("gauge", text) for name, text in _HELP.items()}
    changes = Family("counter", "Versions admitted, failed, promoted and rejected.")

    def put(name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            snapshot[f"cortex_{name}"].samples["", tuple(labels.items())] = value

    with keeper.tracks() as tracks:
        for track in tracks.values():
            model, plan, score = track.name, track.plan, track.score
            put("model_version", plan.serving[-1].number if plan.serving else None, model=model)
            counts = Counter(dict.fromkeys(_STATES, 0))
            for _, state, error in track.states():
                counts[state] += 1
                counts["failed"] += bool(error) and state == "serving"  # its new files have
            for state, count in counts.items():
                put("model_versions", count, model=model, state=state)
            if plan.is_rolling:
                put("rollout_compared", score.compared, model=model)
                put("rollout_agreement", score.agreement(), model=model)
                put("rollout_largest_difference", score.largest_difference, model=model)
                for name, side in (("candidate", score.candidate), ("current", score.current)):
                    put("rollout_requests", side.requests, model=model, side=name)
                    put("rollout_errors", side.errors, model=model, side=name)
                    put("rollout_latency_seconds", side.latency(), model=model, side=name)
        for (model, event), count in list(events.items()):
            changes.samples["_total", (("model", model), ("event", event))] = count
    snapshot["cortex_model_events"] = changes
    if (poller := keeper.poller).is_polling:
        snapshot |= {
            "cortex_model_poll_age_seconds": gauge(
                "Since storage was last listed in full.", monotonic() - poller.good_at
            ),
            "cortex_model_poll_duration_seconds": gauge("Of the last poll.", poller.seconds),
            "cortex_model_polls": Family(
                "counter",
                "Polls of storage, by result.",
                {("_total", (("result", x),)): n for x, n in poller.results.items()},
            ),
        }
    return snapshot
