"""What a served API has beyond its predictor: a desk for queued work, and captures."""

from cortex.config.options import RunOptions
from cortex.core.api import Api
from cortex.lib.examples.capture import Capture
from cortex.lib.examples.segments import Segments
from cortex.lib.log import logger
from cortex.lib.storage.stores import Stores


def equip(api: Api, options: RunOptions, stores: Stores) -> None:
    """Raises StartError."""
    spec = api.spec
    if spec.has_queue:
        from cortex.jobs.service import JobService

        api.desk = JobService(spec, options, stores)
    if spec.capture:
        segments = Segments(spec.capture, spec.name, stores.writable(spec.capture.to))
        api.capture = Capture(spec.capture, segments)
        logger.info("capturing %g%% of requests in %s", 100 * spec.capture.share, spec.capture.to)
