"""Tracebacks of user code, without the server's own frames."""

import traceback
from pathlib import Path

_SERVER = (str(Path(__file__).parents[2]) + "/", "<frozen ")


def user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_SERVER)]
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip()
