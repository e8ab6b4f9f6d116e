"""What an exception of the class's becomes."""

import sys
from typing import Any

from cortex.core.predictor.calling import guarded
from cortex.core.predictor.seldon.stand_ins import SeldonMicroserviceException, is_a
from cortex.lib.call import RawResponse
from cortex.lib.errors import HTTPError, PredictorError
from cortex.lib.log import logger
from cortex.lib.wire.seldon import SeldonError

_MAX_TEXT = 2000


class _Unhandled(Exception):
    pass


class Failures:
    def __init__(self, blueprint: Any, is_old: bool) -> None:
        self._is_old = is_old
        self._app: Any = None if blueprint is None else _app_with(blueprint)

    def translate(self, error: PredictorError) -> HTTPError:
        cause: Any = error.cause
        if self._app and (response := guarded(self._handle, "model_error_handler")(cause)):
            text = response.body[:_MAX_TEXT].decode(errors="replace").strip()
            return SeldonError(response.status, text, response=response)
        if not is_a(cause, SeldonMicroserviceException):
            return error
        status = 400 if self._is_old else cause.status_code
        return SeldonError(
            status, getattr(cause, "message", cause), str(getattr(cause, "reason", ""))
        )

    def _handle(self, error: BaseException) -> RawResponse | None:
        if not isinstance(error, Exception):
            return None
        with self._app.test_request_context():
            try:
                response = self._app.make_response(self._app.handle_user_exception(error))
            except _Unhandled:
                return None
            headers = [(name.lower(), value) for name, value in response.headers]
            return RawResponse(response.status_code, headers, response.get_data())


def _app_with(blueprint: Any) -> Any:
    """It only finds handlers. As under Seldon, those for these two classes are not the user's."""
    app = sys.modules["flask"].Flask("seldon", static_folder=None)
    app.register_blueprint(blueprint)
    if any(app.url_map.iter_rules()):
        logger.warning("the routes of model_error_handler are not served; its handlers are used")
    theirs = getattr(
        sys.modules.get("seldon_core.flask_utils"), "SeldonMicroserviceException", None
    )
    for kind in filter(None, (Exception, theirs)):
        app.register_error_handler(kind, _decline)
    return app


def _decline(error: Exception) -> None:
    raise _Unhandled
