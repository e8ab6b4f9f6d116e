"""Provides Cortex's exceptions to predictors that import them. Our own are in errors.py."""


class CortexException(Exception):
    """An error whose text is a list of messages, joined by colons."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages)
        self.errors = list(messages)

    def wrap(self, *messages: str) -> None:
        """Put messages in front of the existing ones."""
        self.errors[:0] = messages

    def __str__(self) -> str:
        return ": ".join(map(str, self.errors))


class UserException(CortexException):
    """The project or the request is at fault."""


class UserRuntimeException(UserException):
    """User code failed as it ran."""

    def __init__(self, *messages: str) -> None:
        super().__init__(*messages, "runtime exception")
