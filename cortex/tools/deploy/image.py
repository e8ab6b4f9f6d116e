"""From a target to a build context, and to an image if that can be built here."""

import re
import shlex
import sys
from pathlib import Path

from msgspec import Struct

from cortex.config.options import LoadOptions
from cortex.config.target import locate
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.storage.stores import Stores
from cortex.tools.deploy.apis import read_apis
from cortex.tools.deploy.builders import build, build_command, find_builder
from cortex.tools.deploy.context import write_context
from cortex.tools.deploy.packages import needs_of
from cortex.tools.deploy.shipment import gather

_NEWEST_PYTHON = (3, 13)  # as in pyproject.toml, whose upper bound some installers pass over


class ImageOptions(Struct, frozen=True):
    output: Path
    tag: str | None
    base: str | None
    variant: str | None
    extras: tuple[str, ...]
    bakes_models: bool
    builder: str | None
    builds: bool


def make_image(load: LoadOptions, options: ImageOptions) -> str:
    """The image's tag, or the context's folder if none was built. Raises StartError."""
    cache = DownloadCache(load.cache_dir, Stores())
    target = locate(load.target, cache, load.variables)
    apis = read_apis(target, load.api, load.variables)
    shipment = gather(target, apis, cache, with_remote_models=options.bakes_models)
    variants, extras = needs_of(shipment, cache)
    variants = [options.variant] if options.variant else variants
    base = options.base or "python:{}.{}-slim".format(*min(sys.version_info[:2], _NEWEST_PYTHON))
    write_context(
        shipment, options.output, cache.stores, base, variants, {*extras, *options.extras}
    )
    logger.info("the build context is in %s, for %s", options.output, " and ".join(variants))

    name = shipment.name if len(apis) == 1 else urls.basename(target.folder)
    tag = options.tag or "-".join(re.findall("[a-z0-9]+", name.lower())) or "api"
    if options.builds and (builder := options.builder or find_builder()):
        build(builder, options.output, tag)
        return tag
    command = shlex.join(build_command(options.builder or "docker", options.output, tag))
    reason = "there is no docker, podman or buildah that works; " * options.builds
    logger.info("%sto build it, run: %s", reason, command)
    return str(options.output)
