"""The gate's way to `/predict`, for a process that may not have imported NumPy yet."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cortex.core.api import Api
    from cortex.lib.examples.comparison import Heard
    from cortex.lib.examples.format import Example
    from cortex.models.version import Revision


def rehearse(api: "Api", example: "Example", candidate: "Revision | None" = None) -> "Heard":
    from cortex.serve.protocols.cortex import examples

    return examples.rehearse(api, example, candidate)
