"""Tracebacks of user code, without the server's own frames."""

import logging
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from cortex.lib.errors import HTTPError, PredictorError
from cortex.lib.log import log_request, logger

_SERVER = (str(Path(__file__).parents[2]) + "/", "<frozen ")
# Like the import path, this belongs to the process.
_not_installed: list[str] = []


def advise_on_imports(not_installed: Sequence[str]) -> None:
    """Names the project's dependency files that were not acted on."""
    _not_installed[:] = not_installed


def log_failure(error: HTTPError, request: str) -> None:
    if isinstance(error, PredictorError):
        frames = user_traceback(error.cause)
        log_request(logger, logging.ERROR, request, "%s failed:\n%s", error.place, frames)
    else:
        detail = f" ({error.detail})" if error.detail else ""
        log_request(logger, logging.ERROR, request, "%d: %s%s", error.status, error.message, detail)


def user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_SERVER)]
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip() + _import_advice(error)


def user_stack(thread: int) -> str:
    """Where the thread is now."""
    frame = sys._current_frames().get(thread)
    frames = traceback.extract_stack(frame) if frame else []
    ours = [at for at, each in enumerate(frames) if each.filename.startswith(_SERVER[0])]
    users = [x for x in frames[ours[0] if ours else 0 :] if not x.filename.startswith(_SERVER)]
    return "".join(traceback.format_list(users)).rstrip()


def _import_advice(error: BaseException) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return ""
    if _not_installed:
        return (
            f"\nThe project has {' and '.join(_not_installed)}, which is acted on only with "
            f"--install. Add that flag, or install {error.name} for {sys.executable}."
        )
    return (
        f"\nInstall {error.name} for {sys.executable}, list it in requirements.txt and start with "
        "--install, or set predictor.python_path."
    )
