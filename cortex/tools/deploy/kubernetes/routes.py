"""A TrafficSplitter as a route of the Gateway API."""

from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta

from cortex.config.document import Document, KeyPath
from cortex.config.keys import Name, Section
from cortex.config.spec import Kind, Networking
from cortex.config.validation import Validator
from cortex.lib.log import logger
from cortex.lib.wording import quote
from cortex.tools.deploy.kubernetes.objects import Object, dns_name, made, selector
from cortex.tools.deploy.kubernetes.workloads import SERVICE_PORT

_MOST_BACKENDS = 16  # the Gateway API's bound
_USUAL_GATEWAY = "gateway"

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
    """Divides one endpoint's requests among APIs. Only `cortex manifests` acts on it."""

    name: Name
    """The route's name."""
    kind: str
    """`TrafficSplitter`, or its older name `APISplitter`."""
    apis: list[Share]
    """The APIs and their weights."""
    networking: Networking = Networking()
    """The route's `endpoint`. Default: its name."""


def read_splitter(
    document: Document, path: KeyPath, given: object, kinds: Mapping[str, Kind]
) -> Splitter:
    """`kinds` are those of the file's APIs. Raises SpecError."""
    splitter = Validator(document, lenient=False).section(Splitter, given, path)
    names = [each.name for each in splitter.apis]
    weights = [each.weight for each in splitter.apis if not each.shadow]
    problems = {
        f"the weights add up to {sum(weights)}; expected 100": sum(weights) != 100,
        f"expected at most {_MOST_BACKENDS} that are no shadow": len(weights) > _MOST_BACKENDS,
        "expected at most one shadow": len(names) - len(weights) > 1,
        **{f"{quote(name)} is there twice": names.count(name) > 1 for name in names[:100]},
        **{
            f"{quote(x)} is not a realtime API": kinds.get(x, "realtime") != "realtime"
            for x in names
        },
    }
    for problem in filter(problems.get, problems):
        raise document.error((*path, "apis"), f"apis: {problem}")
    for name in names:
        if name not in kinds:
            logger.warning("%s: %s is not in this file, so deploy it too", splitter.name, name)
    return splitter


def route(splitter: Splitter, gateway: str | None) -> Object:
    if gateway is None:
        logger.warning('%s joins a Gateway named "gateway"; --gateway names another', splitter.name)
    namespace, _, parent = (gateway or _USUAL_GATEWAY).rpartition("/")
    endpoint = "/" + "/".join(
        filter(None, (splitter.networking.endpoint or splitter.name).split("/"))
    )
    rewrite = {"path": {"type": "ReplaceFullPath", "replaceFullPath": "/predict"}}
    filters: list[Object] = [{"type": "URLRewrite", "urlRewrite": rewrite}]
    backends = []
    for share in splitter.apis:
        service = {"name": dns_name(share.name), "port": SERVICE_PORT}
        if share.shadow:
            mirror = {
                "backendRef": service,
                "percent": share.weight if share.weight < 100 else None,
            }
            filters.append({"type": "RequestMirror", "requestMirror": mirror})
        else:
            backends.append(service | {"weight": share.weight})
    matches = [{"path": {"type": "Exact", "value": endpoint}}]
    spec = {
        "parentRefs": [{"name": parent, "namespace": namespace or None}],
        "rules": [{"matches": matches, "filters": filters, "backendRefs": backends}],
    }
    name = dns_name(splitter.name)
    return made("gateway.networking.k8s.io/v1", "HTTPRoute", name, selector(name), spec)
