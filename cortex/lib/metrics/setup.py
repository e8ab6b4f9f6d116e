"""Puts the metrics together for one API."""

from pathlib import Path

from cortex.lib.log import logger
from cortex.lib.metrics.classes import ClassRegistry
from cortex.lib.metrics.own import MetricsClient
from cortex.lib.metrics.recorder import Recorder
from cortex.lib.metrics.statsd import Statsd
from cortex.lib.spec.api_spec import ApiSpec
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Stores


def start_recorder(
    spec: ApiSpec, address: tuple[str, int], stores: Stores, state_dir: Path
) -> Recorder:
    logger.info("metrics go to statsd at %s:%d", *address)
    classes = None
    if spec.tracker and spec.tracker.model_type == "classification":
        inside = spec.dialect.classes_folder.format(id=spec.id)
        folder = urls.join(spec.state_root(state_dir), inside)
        classes = ClassRegistry(stores.of(folder), folder, spec.tracker.max_classes)
    return Recorder(spec, Statsd(*address, spec.statsd), classes, MetricsClient(*address))
