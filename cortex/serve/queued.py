"""What a runner borrows from `/predict`. Only a runner imports the protocol's code."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cortex.jobs.runner.orders import Translation
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.headers import StoredHeaders

if TYPE_CHECKING:
    from cortex.lib.api import Api
    from cortex.lib.call import Body
    from cortex.lib.examples.comparison import Heard
    from cortex.lib.examples.format import Example
    from cortex.lib.model.edition import Edition


def _rehearse(api: "Api", example: "Example", candidate: "Edition | None") -> "Heard":
    from cortex.serve.protocols.cortex.examples import rehearse

    return rehearse(api, example, candidate)


def _body(
    data: bytes, stored: Mapping[str, str], spec: ApiSpec
) -> tuple["Body", Mapping[str, str]]:
    from cortex.serve.protocols.cortex.body import HttpBody

    headers = StoredHeaders(stored)
    return HttpBody(data, headers, spec), headers


TRANSLATION = Translation(_rehearse, _body)
