"""What the command line says about the cluster."""

from collections.abc import Mapping

from msgspec import Struct


class JobOrder(Struct, frozen=True):
    arguments: tuple[str, ...]  # of `cortex job submit`
    output: str | None  # None: it is for a task
    workers: int


class ClusterOptions(Struct, frozen=True):
    image: str
    spec: str | None  # None: the image has it
    namespace: str | None
    secret: str | None
    service_account: str | None
    variables: Mapping[str, str]
    prometheus: str | None  # the one that KEDA asks. None: there is no KEDA
    gateway: str | None
    has_sidecar: bool
    job: JobOrder | None
