"""What every convention needs in order to call user code."""

from collections.abc import Callable
from typing import Any, TypeVar

from cortex.lib.call import Request
from cortex.lib.context import CallContext
from cortex.lib.errors import HTTPError, InputError, ModelFailure, PredictorError, UnknownModel
from cortex.lib.predictor.importing import user_code
from cortex.lib.slots import Slots

T = TypeVar("T")


def read_payload(label: str, request: Request, context: CallContext) -> object:
    payload = request.body.payload()
    context.show(label, payload)
    return payload


def set_up(work: Callable[[], T], doing: str, slots: Slots) -> T:
    """Some frameworks must be used on the thread that set them up."""

    def attempt() -> T:
        with user_code(doing):
            return work()

    return slots.submit(attempt).result() if slots.count == 1 else attempt()


def guarded(function: Callable[..., T], place: str) -> Callable[..., T]:
    """The function, raising only HTTPError."""

    def call(*arguments: Any, **named: Any) -> T:
        try:
            return function(*arguments, **named)
        except (InputError, UnknownModel, ModelFailure) as error:  # a client's
            raise PredictorError(place, error) from None
        except HTTPError:
            raise
        except BaseException as error:  # sys.exit() too: it ends one request, not a slot
            raise PredictorError(place, error) from None

    return call
