"""Loads the specs of all the APIs that one process is to run, and checks that they can share it."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from cortex.config.options import LoadOptions
from cortex.config.selection import api_names, select_api, traffic_splitters
from cortex.config.spec import DEFAULT_PORT, MAX_APIS, ApiSpec, Limits, Listeners
from cortex.config.splitter import Splitter, read_splitter
from cortex.config.target import Target, locate
from cortex.lib.errors import SpecError
from cortex.lib.storage import urls
from cortex.lib.storage.cache import DownloadCache
from cortex.lib.wording import quote, suggest

Options = TypeVar("Options", bound=LoadOptions)

SERVE_APART = "or serve each by itself, with --api"


class ServerSpec(Struct, frozen=True):
    """Holds the APIs of one server, job or command."""

    apis: tuple[ApiSpec, ...]  # all that are loaded, each after those that it calls
    names: tuple[str, ...]  # of those that take requests. The others are called, or run examples
    splitters: tuple[Splitter, ...] = ()
    targets: Mapping[str, str] = {}  # by API, if there are several: the target that it is from
    notes: tuple[str, ...] = ()  # to log at the start

    @property
    def served(self) -> list[ApiSpec]:
        by_name = {spec.name: spec for spec in self.apis}
        return [by_name[name] for name in self.names]

    @property
    def shared(self) -> ApiSpec:
        """Return a spec with the settings of the whole server, such as its port and workers."""
        served = self.served
        return served[0] if len(served) == 1 else _merged(served)

    @property
    def load_timeout(self) -> float | None:
        """Return how long all the APIs may take to load, or None for no limit."""
        limits = [spec.limits.load_timeout for spec in self.apis]
        return sum(filter(None, limits)) if all(limits) else None

    def changed(self, change: Callable[[ApiSpec], ApiSpec]) -> "ServerSpec":
        """Return a copy in which each API's spec has been changed."""
        return replace(self, apis=tuple(map(change, self.apis)))

    def called_by(self, names: Iterable[str]) -> set[str]:
        """Return the names of the APIs that these call, directly or through others."""
        callers, called = set(names), set[str]()
        for spec in reversed(self.apis):
            if spec.name in callers or spec.name in called:
                called.update(spec.calls)
        return called

    def options_for(self, name: str, options: Options) -> Options:
        """Return the options with which another process loads one of these APIs by itself."""
        if name not in self.targets:
            return options
        return replace(
            options, target=self.targets[name], more_targets=(), api=name, has_siblings=True
        )


def load_server(
    options: LoadOptions,
    cache: DownloadCache,
    *,
    needs_one: bool = False,
    with_callers: bool = False,
) -> ServerSpec:
    """Find the targets, and return the API that `options` names, or else all. Raises StartError.

    With `needs_one`, a file that has several APIs is an error unless one is named.
    `with_callers` also loads the APIs whose examples its new model versions must pass.
    """
    environ, given = options.variables, (options.target, *options.more_targets)
    if options.api and options.more_targets:
        raise SpecError("--api chooses among the APIs of one file; give only that target")
    apis: dict[str, ApiSpec] = {}
    targets: dict[str, str] = {}
    splitters, notes = [], []
    for each in given:
        target, url = locate(each, cache, environ), urls.resolve(os.getcwd(), each)
        names = api_names(target.document)
        takes_all = not (options.api or needs_one)
        chosen = names if takes_all and len(names) > 1 else [options.api]
        specs = [target.spec(environ, name) for name in chosen]
        for spec in specs:
            if spec.name in targets:
                raise SpecError(
                    f"{urls.shown(targets[spec.name])} and {urls.shown(url)} would both be named "
                    f'{quote(spec.name)}; list them under "apis" in a cortex.yaml, each with a name'
                )
            targets[spec.name] = url
        loaded = with_called(target, specs, environ)
        if with_callers:
            callers = {name for spec in loaded if spec.predictor.models for name in spec.callers}
            others = (target.spec(environ, x) for x in sorted(callers - {x.name for x in loaded}))
            loaded += [spec for spec in others if spec.kind == "realtime"]
            loaded = with_called(target, loaded, environ)
        apis |= {spec.name: spec for spec in loaded}
        kinds = {spec.name: spec.kind for spec in specs}
        for path, keys in traffic_splitters(target.document).items() if takes_all else ():
            splitter = read_splitter(target.document, path, keys, kinds)
            if missing := next((x.name for x in splitter.apis if x.name not in kinds), None):
                notes.append(f"{splitter.name} is not served, as {missing} is not in its file")
            else:
                splitters.append(splitter)
    own_targets = targets if len(targets) > 1 else {}
    server = ServerSpec(
        tuple(apis.values()), tuple(targets), tuple(splitters), own_targets, tuple(notes)
    )
    if len(apis) == 1:
        return server
    _check_sharing(server)
    # What an init container has put in --model-dir is one API's model, and nothing says whose.
    return server.changed(lambda x: replace(x, loading=replace(x.loading, use_model_dir="never")))


def with_called(
    target: Target, specs: Sequence[ApiSpec], environ: Mapping[str, str]
) -> list[ApiSpec]:
    """Return the specs and all that they call, each after those that it calls. Raises SpecError."""
    known, given = api_names(target.document), {spec.name: spec for spec in specs}
    ordered: dict[str, ApiSpec] = {}

    def add(spec: ApiSpec, callers: tuple[str, ...]) -> None:
        def error(problem: str) -> SpecError:
            name = spec.name if spec.name in known else None
            return select_api(target.document, name, environ).error("calls", problem)

        path = (*callers, spec.name)
        for name in spec.calls:
            if name in path:
                cycle = " -> ".join((*path[path.index(name) :], name))
                raise error(f"these calls form a cycle: {cycle}")
            if name not in known:
                others = [each for each in known if each and each != spec.name]
                hint = suggest(name, others) if others else 'list both under "apis"'
                raise error(f"there is no API named {quote(name)}; {hint}")
            if len(path) == MAX_APIS:
                raise error(f"calls go at most {MAX_APIS} APIs deep")
            called = ordered.get(name) or given.get(name) or target.spec(environ, name)
            if called.kind != "realtime":
                raise error(f"{quote(name)} is not a realtime API")
            if name not in ordered:
                add(called, path)
        ordered[spec.name] = spec

    for spec in specs:
        add(spec, ())
    return list(ordered.values())


def _check_sharing(server: ServerSpec) -> None:
    """Raise SpecError if two APIs would get in each other's way in one process."""
    apis, served = server.apis, server.served
    if len(apis) > MAX_APIS:
        raise SpecError(f"a server runs at most {MAX_APIS} APIs; choose one with --api NAME")
    folders = [(x.name, None, x.predictor.code.project) for x in apis if x.predictor.code]
    if pair := _conflict(folders):
        raise SpecError(f"{pair} have their code in different folders, and a server runs one")
    for variable in {name for spec in apis for name in spec.predictor.env}:
        values = [(x.name, variable, x.predictor.env.get(variable)) for x in apis]
        if pair := _conflict([each for each in values if each[2] is not None]):
            raise SpecError(
                f"{pair} give {variable} different values, and a process has one environment; "
                f"move it from predictor.env to predictor.config, {SERVE_APART}"
            )

    owners = [(x.name, x.endpoint) for x in served] + [
        (x.name, x.endpoint) for x in server.splitters
    ]
    names = [*server.names, *(x.name for x in server.splitters)]
    owners += [(name, f"/{name}/predict") for name in names]
    with_queue = [x for x in served if x.has_queue]
    for what, claims in (
        ("endpoint", owners),
        ("metadata_root", [(x.name, x.metadata_root) for x in apis]),
        ("queue.url", [(x.name, x.jobs.queue.url) for x in with_queue]),
    ):
        if pair := _conflict([(name, value, name) for name, value in claims if value]):
            raise SpecError(f"{pair} have the same {what}; give each its own, {SERVE_APART}")
    if len(set(names)) < len(names):
        raise SpecError("a TrafficSplitter has the name of another entry; rename it")


def _conflict(claims: Collection[tuple[str, object, object]]) -> str | None:
    """Name two APIs that give one key different values. Each claim is an API, a key and a value."""
    first: dict[object, tuple[str, object]] = {}
    for name, key, value in claims:
        other, its_value = first.setdefault(key, (name, value))
        if its_value != value:
            return f"{quote(other)} and {quote(name)}"
    return None


def _merged(specs: Sequence[ApiSpec]) -> ApiSpec:
    """Return the spec for what several APIs share: the process, the port and the common routes."""
    first, listing_origins = specs[0], [spec for spec in specs if spec.has_listed_origins]
    origins = (origin for spec in listing_origins or specs for origin in spec.cors_origins)
    predictor = replace(
        first.predictor,
        code=None,
        workers=max(spec.predictor.workers for spec in specs),
        config={key: x for spec in reversed(specs) for key, x in spec.predictor.config.items()},
    )
    return replace(
        first,
        name=", ".join(spec.name for spec in specs),
        kind="realtime",
        predictor=predictor,
        limits=_merged_limits([spec.limits for spec in specs]),
        protocols=replace(first.protocols, predict="cortex"),
        jobs=replace(first.jobs, takes_requests=False),
        endpoint=None,
        port=next((spec.port for spec in specs if spec.port != DEFAULT_PORT), DEFAULT_PORT),
        listeners=Listeners(),
        console=any(spec.console for spec in specs),
        cors_origins=tuple(dict.fromkeys(origins)),
        has_listed_origins=bool(listing_origins),
    )


def _merged_limits(limits: Sequence[Limits]) -> Limits:
    """Return the largest of each limit, or the sum of those that the APIs use up side by side."""
    merged: dict[str, Any] = {}
    for key in asdict(limits[0]):
        values = [getattr(each, key) for each in limits]
        if key in ("max_connections", "max_in_flight"):
            merged[key] = sum(values)
        elif key in ("max_worker_requests", "max_worker_memory"):  # one API is enough to ask
            merged[key] = max(filter(None, values), default=None)
        else:
            merged[key] = None if None in values else max(values)
    return Limits(**merged)
