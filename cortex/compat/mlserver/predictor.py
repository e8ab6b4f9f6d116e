"""Wires an MLServer folder into one `Predictor`, which stands for those of its models."""

import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from cortex.compat.mlserver.modules import share_folders
from cortex.compat.mlserver.settings import MlServer
from cortex.config.spec import ApiSpec
from cortex.core.dependencies import first_package_folder
from cortex.core.predictor.base import OnThread, Predictor, user_code
from cortex.core.predictor.source import enter_project
from cortex.core.project import Project
from cortex.lib.errors import StartError
from cortex.lib.log import logger
from cortex.lib.metrics.client import MetricsClient


def build_predictor(
    spec: ApiSpec,
    project: Project,
    plain: Predictor,
    metrics_client: MetricsClient,
    on_thread: OnThread,
) -> Predictor:
    code, convention = spec.predictor.code, spec.predictor.convention
    assert code is not None and isinstance(convention, MlServer)
    found = find_spec("mlserver")
    if found is None or found.origin is None:  # a mere folder of that name has no origin
        raise StartError(
            "an MLServer folder needs the [mlserver] extra: install cortex-serve[mlserver]"
        )
    with user_code("importing mlserver"):
        from cortex.compat.mlserver.registry import Models
        from cortex.compat.mlserver.repository import Repository
    _share_log()

    repository, started_in = Repository(project.folder.absolute() / code.path), os.getcwd()
    enter_project(code, project, spec)
    sys.path.insert(first_package_folder(sys.path), str(repository.root))
    sys.path.append(started_in)  # `mlserver start` imports from both
    share_folders(repository.root, Path(started_in))
    models = Models(spec, plain, repository, convention.server_name)
    if convention.loads_at_start:
        models.load_all()
    return replace(plain, repository=models)


def _share_log() -> None:
    """Models write to MLServer's logger, which only its own server would set up."""
    theirs = logging.getLogger("mlserver")
    if not theirs.handlers:
        theirs.handlers, theirs.propagate = list(logger.handlers), logger.propagate
        theirs.setLevel(logger.level)
