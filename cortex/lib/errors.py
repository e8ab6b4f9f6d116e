"""Defines every error that the server raises, as one tree.

CortexError
├── WouldBlock              a step is to be tried again, on a thread that may wait
├── StartError              the API cannot start: the message is printed and the exit is 1
│   ├── TemporaryError      the exit is 75. Those marked * are of this kind too
│   ├── SpecError
│   ├── ModelError
│   │   ├── Inconclusive *
│   │   └── Refused
│   │       └── FailedExamples
│   │           └── LiveModelRefused
│   ├── UserCodeError
│   ├── JobError
│   │   └── BadInput
│   └── StorageError
│       ├── AccessDenied
│       ├── NoRoom *
│       ├── NotInStorage
│       ├── ObjectChanged
│       ├── StorageUnavailable *
│       └── TooLargeForSpec
└── HTTPError               one call fails: the status and message go to the caller
    ├── InputError          400
    │   └── UnknownSignature
    ├── Unauthorised        401
    ├── Forbidden           403
    ├── UnknownModel        404
    │   └── ModelNotReady
    ├── NotAcceptable       406
    ├── TooSlow             408
    ├── Conflict            409
    ├── TooLarge            413
    ├── UnsupportedBody     415
    ├── CallerGone          499
    ├── PredictorError      400, 404 or 500
    ├── ServerFault         500
    │   ├── InternalError
    │   ├── UnwritableResult
    │   └── ModelFailure
    ├── UnknownOperation    501
    ├── Unavailable         503
    │   └── Superseded
    └── TimedOut            504
"""

from collections.abc import Iterator

PICKLE_WARNING = (
    "is a pickle, which can run any code as it loads and cannot be read first; "
    "if you trust it, start with --allow-pickle"
)


class CortexError(Exception):
    """The base of all errors that Cortex Serve can explain to its user."""


class WouldBlock(CortexError):
    """A step would have to wait on a thread that must not, and is to be retried on another."""


class StartError(CortexError):
    """The API cannot start."""


class TemporaryError(StartError):
    """The same command may work later, with no change to it."""


class SpecError(StartError):
    """The configuration is wrong."""


class ModelError(StartError):
    """The model's files cannot be found or loaded."""


class Inconclusive(ModelError, TemporaryError):
    """A version could not be tried just now, through no fault of its own."""


class Refused(ModelError):
    """A version has failed its checks, and stays out until its files or the project change."""


class FailedExamples(Refused):
    """A version has failed its examples or the project's, which any project file may cause."""

    caller = ""  # the API whose examples they are, if it only calls the model's API


class LiveModelRefused(FailedExamples):
    """Examples have been added to a version that served, and its model fails them."""


class UserCodeError(StartError):
    """The predictor cannot be imported or built."""


class JobError(StartError):
    """A job cannot be submitted or found, or cannot go on."""


class BadInput(JobError):
    """A job's input cannot be split into rows."""


class StorageError(StartError):
    """A file or object cannot be read or written."""


class AccessDenied(StorageError):
    """The credentials do not reach the path. S3 says this of an absent key too."""


class TooLargeForSpec(StorageError):
    """A file is over the size that a spec may have, so it was not downloaded."""


class NoRoom(StorageError, TemporaryError):
    """The disk is full."""


class NotInStorage(StorageError):
    """There is nothing at the path."""


class ObjectChanged(StorageError):
    """An object was replaced or removed after it was listed."""


class StorageUnavailable(StorageError, TemporaryError):
    """Storage did not answer. It may later, and a cached copy will do until then."""


class HTTPError(CortexError):
    """Raise this in a predictor to answer with `status` and `{"error": message}`."""

    detail = ""  # for the log, and not the caller

    def __init__(self, status: int, message: str) -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"an HTTPError's status is a number from 400 to 599, not {status!r}")
        super().__init__(message)
        self.status = int(status)
        self.message = str(message)


class _FixedStatus(HTTPError):
    """An HTTP error whose status comes from its class."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(self.status, message)
        self.detail = detail


class InputError(_FixedStatus):
    """The caller's input cannot be read, or does not fit the model."""

    status = 400


class BadRows(InputError):
    """Some rows of a table cannot be scored. The others may be sent again without them."""

    def __init__(self, problems: dict[int, str]) -> None:
        self.problems = problems  # by the row's position, each like 'column "age": is missing'
        first = min(problems)
        super().__init__(f"row {first}, {problems[first]}")


class UnknownSignature(InputError):
    """The model has no signature of that name."""


class Unauthorised(_FixedStatus):
    """The request has no key, or a wrong one."""

    status = 401


class Forbidden(_FixedStatus):
    """The request is not allowed, whatever key it has."""

    status = 403


class UnknownModel(_FixedStatus):
    """No such model or version is served."""

    status = 404


class ModelNotReady(UnknownModel):
    """The model is known, but has not said that it is ready."""


class NotAcceptable(_FixedStatus):
    """The result has no form in the type that the caller asked for."""

    status = 406


class TooSlow(_FixedStatus):
    """The request did not arrive in time, or its stream was not read."""

    status = 408


class Conflict(_FixedStatus):
    """The server's present state does not allow what is asked."""

    status = 409


class TooLarge(_FixedStatus):
    """The request is over a limit."""

    status = 413


class UnsupportedBody(_FixedStatus):
    """The body is in an encoding that the server does not read."""

    status = 415


class CallerGone(_FixedStatus):
    """Nobody waits for the answer any more."""

    status = 499

    def __init__(self) -> None:
        super().__init__("the caller closed its side of the connection, so the work was dropped")


class ServerFault(_FixedStatus):
    """The request failed, but not because of the caller or of an exception in user code."""

    status = 500


class InternalError(ServerFault):
    """The server has a bug. The cause goes to the log, and not to the caller."""

    def __init__(self) -> None:
        super().__init__("internal server error; the server's log has the cause")


class UnwritableResult(ServerFault):
    """The predictor returned a value that cannot be serialised."""


class ModelFailure(ServerFault):
    """The model's runtime failed, and not because of the input."""

    def __init__(self, detail: str) -> None:
        super().__init__("the model failed; the server's log has the cause", detail)

    def __str__(self) -> str:
        return self.detail


class Unavailable(_FixedStatus):
    """The server is full, starting or stopping, or the model's runtime cannot be reached."""

    status = 503


class Superseded(Unavailable):
    """The version whose signature was used is no longer the one that is served."""


class UnknownOperation(_FixedStatus):
    """The predictor has no handler for the operation."""

    status = 501


class TimedOut(_FixedStatus):
    """The request's deadline passed."""

    status = 504

    def __init__(self, message: str = "no answer within the time limit (limits.timeout)") -> None:
        super().__init__(message)


class PredictorError(HTTPError):
    """User code raised `cause`. It is the caller's fault only if a client refused the input."""

    def __init__(self, place: str, cause: BaseException) -> None:
        if isinstance(cause, InputError | UnknownModel):
            super().__init__(cause.status, cause.message)
        else:
            super().__init__(500, "the predictor failed; the server's log has the traceback")
        self.place = place
        self.cause = cause


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and then the errors that led to it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__
