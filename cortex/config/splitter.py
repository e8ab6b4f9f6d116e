"""Defines and reads a `TrafficSplitter`, which divides one endpoint's requests among APIs."""

from collections import Counter
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from cortex.config.keys import Name, Section
from cortex.config.spec import Networking
from cortex.config.validation import KeyValidator
from cortex.lib.document import Document, KeyPath
from cortex.lib.errors import SpecError
from cortex.lib.wording import quote

_MAX_SHARES = 16  # the limit of Kubernetes's Gateway API

Weight = Annotated[int, Meta(ge=0, le=100, description="a whole number from 0 to 100")]


class Share(Section, frozen=True):
    """Gives one API its share of a TrafficSplitter's requests."""

    name: Name
    """The name of a realtime API in the same file."""
    weight: Weight
    """Its percentage of requests; up to 16 weights, not counting a shadow's, add up to 100."""
    shadow: bool = False
    """The API gets a copy of its share of requests, and answers nobody."""


class Splitter(Section, frozen=True):
    """Divides one endpoint's requests among APIs, in a server or in `cortex manifests`."""

    name: Name
    """The route's name."""
    kind: str
    """`TrafficSplitter`, or its older name `APISplitter`."""
    apis: list[Share]
    """The APIs and their weights."""
    networking: Networking = Networking()
    """The route's `endpoint`. Default: its name."""

    @property
    def endpoint(self) -> str:
        return "/" + "/".join(filter(None, (self.networking.endpoint or self.name).split("/")))


def read_splitter(
    document: Document, path: KeyPath, keys: object, kinds: Mapping[str, str]
) -> Splitter:
    """Validate a TrafficSplitter against the `kinds` of the file's APIs. Raises SpecError."""

    def refuse(problem: str) -> SpecError:
        return document.error((*path, "apis"), f"apis: {problem}")

    splitter = KeyValidator(document, lenient=False).section(Splitter, keys, path)
    weights = [api.weight for api in splitter.apis if not api.shadow]
    if sum(weights) != 100:
        raise refuse(f"the weights add up to {sum(weights)}; expected 100")
    if len(weights) > _MAX_SHARES:
        raise refuse(f"expected at most {_MAX_SHARES} that are no shadow")
    if len(splitter.apis) - len(weights) > 1:
        raise refuse("expected at most one shadow")
    for name, count in Counter(api.name for api in splitter.apis).items():
        if count > 1:
            raise refuse(f"{quote(name)} is there twice")
        if kinds.get(name, "realtime") != "realtime":
            raise refuse(f"{quote(name)} is not a realtime API")
    return splitter
