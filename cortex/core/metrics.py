"""Builds the recorder of an API's metrics from its configuration."""

from pathlib import Path

from msgspec.structs import asdict

from cortex.config.spec import ApiSpec
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.metrics.statsd import Address, StatsdWriter
from cortex.lib.metrics.tracker import ClassRegistry, Tracker
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores


def start_recorder(spec: ApiSpec, address: Address, stores: Stores, state_dir: Path) -> Recorder:
    """Return a recorder that sends to statsd, and keeps the predicted classes in storage."""
    logger.info("metrics go to statsd at %s:%d", *address)
    classes = None
    if spec.tracker and spec.tracker.model_type == "classification":
        inside = spec.metrics.classes_folder.format(id=spec.id)
        folder = urls.join(spec.state_root(state_dir), inside)
        classes = ClassRegistry(stores.of(folder), folder, spec.tracker.max_classes)
    statsd = StatsdWriter(address, spec.statsd.tag_sets, **asdict(spec.statsd.names))
    return Recorder(statsd, MetricsClient(address), _tracker(spec), classes)


def silent_recorder(spec: ApiSpec) -> Recorder:
    """Return a recorder that sends and stores nothing, for an API that serves no callers."""
    statsd = StatsdWriter(None, (), **asdict(spec.statsd.names))
    return Recorder(statsd, MetricsClient(None), _tracker(spec), None)


def _tracker(spec: ApiSpec) -> Tracker | None:
    if spec.tracker is None:
        return None
    is_classifier = spec.tracker.model_type == "classification"
    return Tracker(spec.tracker.key, is_classifier, spec.metrics.tracks_rows)
