"""Makes one `Predictor` of an MLServer folder, which passes each request to the right model.

This module does not import `mlserver` at the top, so that it can report a missing extra.
"""

import logging
import sys
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from cortex.compat.mlserver.modules import share_folders
from cortex.compat.mlserver.settings import MlServerSettings
from cortex.core.dependencies import first_package_folder
from cortex.core.predictor.base import Predictor, user_code
from cortex.core.predictor.source import PredictorSource, enter_project
from cortex.lib.errors import StartError
from cortex.lib.log import logger


def build_predictor(source: PredictorSource) -> Predictor:
    """Load the folder's models, and return a predictor with their repository. Raises StartError."""
    spec, project, base = source.spec, source.project, source.base
    code, settings = spec.predictor.code, spec.predictor.convention
    assert project and code is not None and isinstance(settings, MlServerSettings)
    found = find_spec("mlserver")
    if found is None or found.origin is None:  # a plain folder named mlserver has no origin
        raise StartError(
            "an MLServer folder needs the [mlserver] extra: install cortex-serve[mlserver]"
        )
    with user_code("importing mlserver"):
        from cortex.compat.mlserver.repository import MlServerRepository  # needs the extra
    models_log = logging.getLogger("mlserver")  # only MLServer's own server gives it handlers
    if not models_log.handlers:
        models_log.handlers, models_log.propagate = list(logger.handlers), logger.propagate
        models_log.setLevel(logger.level)

    target, started_in = project.folder.absolute() / code.path, Path.cwd()
    repository = MlServerRepository(target, spec, base, settings.server_name)
    enter_project(code, project, spec)
    sys.path.insert(first_package_folder(sys.path), str(repository.root))
    sys.path.append(str(started_in))  # `mlserver start` imports from both
    share_folders(repository.root, started_in)
    if settings.loads_at_start:
        repository.load_all()
    return replace(base, repository=repository)
