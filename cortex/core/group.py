"""Loads the APIs of one process together, and checks each one's versions against its callers."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

from cortex.config.server import ServerSpec
from cortex.core.api import Api
from cortex.core.dry_run import dry_run
from cortex.core.loading import ApiLoader
from cortex.core.steps import CalledApi, CalledApis
from cortex.lib.errors import FailedExamples, ModelError, StartError, UserCodeError
from cortex.lib.examples import Example
from cortex.lib.log import logger
from cortex.models.context import CallTree, ModelContext
from cortex.models.gate import conclusive, mismatch, raise_failures, read_own_examples
from cortex.models.policy import MAX_FALLBACKS
from cortex.models.version import Revision


class ApiGroup:
    """Holds the APIs that one process has loaded."""

    def __init__(self, server: ServerSpec, apis: Sequence[Api]) -> None:
        self.server = server
        self.apis = {api.spec.name: api for api in apis}  # each after those that it calls
        self.served = [self.apis[name] for name in server.names]
        for api in self.served:
            api.served = self.served
            called = server.called_by([api.spec.name]) - set(server.names)
            api.only_called = [each for name, each in self.apis.items() if name in called]

    def follow(self) -> None:
        """Start trying the new versions of every API's models."""
        for api in self.apis.values():
            api.models.follow(api.executor.is_spare)

    def background_count(self) -> int:
        """Return how much work goes on after its request has been answered."""
        return sum(len(api.executor.background) for api in self.apis.values())

    def wait_for_background(self) -> None:
        """Wait for that work. Callers come first, as theirs may start more in the others."""
        for api in reversed(self.apis.values()):
            api.executor.background.wait()

    def close(self, flush_seconds: float = 0.0) -> None:
        """Stop looking for new versions, and write the captures and metrics that are left."""
        for api in self.apis.values():
            api.close(flush_seconds)
            api.recorder.close(flush_seconds)


class GroupLoader:
    """Starts each API after those that it calls. `skipped` ones get no models and no predictor."""

    def __init__(
        self, server: ServerSpec, loaders: Sequence[ApiLoader], skipped: Collection[str] = ()
    ) -> None:
        self._server = server
        self._all = loaders
        self._loaders = {x.spec.name: x for x in loaders if x.spec.name not in skipped}
        self._is_started = False

    def load(self) -> ApiGroup:
        """Load the models and the predictors, and run the examples. Raises StartError."""
        try:
            for name, loader in self._loaders.items():
                with self._naming(name):
                    called = {x: CalledApi(partial(self._api, x)) for x in loader.spec.calls}
                    loader.open(CalledApis(called), self._loaders)
                    self._start(name)
            for loader in self._loaders.values():
                loader.confirm()
        except BaseException:
            for loader in self._all:  # The process may live on, as after a failed `cortex.load`.
                loader.models.close()
            raise
        self._is_started = True
        return ApiGroup(self._server, [loader.api for loader in self._all])

    def _api(self, name: str) -> Api:
        return self._loaders[name].api

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """Say in the log, and in an error, which of several APIs is being loaded."""
        if len(self._all) == 1:
            yield
            return
        logger.info("loading %s", name)
        try:
            yield
        except StartError as error:
            error.args = (f"{name}: {error}",)
            raise

    # At the start, a caller is built after the APIs that it calls have chosen their versions.

    def _start(self, name: str) -> None:
        loader = self._loaders[name]
        build = partial(self._build_caller, loader) if loader.spec.calls else loader.build
        loader.start(build, partial(self._check_callers, name))

    def _build_caller(self, loader: ApiLoader) -> None:
        """Build a predictor. If a called model's version breaks it, go back to an earlier one."""
        called = self._server.called_by([loader.spec.name])
        inner = [each for name, each in self._loaders.items() if name in called]
        while True:
            before = [each.models.serving() for each in inner]
            problem = self._try(loader, tree := CallTree())
            if before == [each.models.serving() for each in inner]:  # no other worker changed them
                if problem is None:
                    return
                if not self._refuse_cause(loader, tree, problem):
                    if not (isinstance(problem, FailedExamples) and loader.models.is_open):
                        raise problem
                    loader.build()  # The gate is to judge the caller's own versions.
                    return
            self._restart_changed(inner, before)

    def _restart_changed(self, loaders: list[ApiLoader], before: list[list[Revision]]) -> None:
        """Start again the APIs whose versions have changed, and those that call them."""
        restarted: set[str] = set()
        for each, serving in zip(loaders, before, strict=True):
            if serving != each.models.serving() or restarted.intersection(each.spec.calls):
                restarted.add(each.spec.name)
                self._start(each.spec.name)

    def _try(self, loader: ApiLoader, tree: CallTree) -> StartError | None:
        """Build a predictor and run its examples, with the tree's candidates. Return what fails."""
        try:
            ModelContext(is_live=False, tree=tree).run(loader.build)
            failures = []
            for example, own in (examples := _examples_of(loader)):
                result = conclusive(example, dry_run(loader.api, example, own, tree))
                failures += mismatch(example, result)
            raise_failures(failures, len(examples))
        except (FailedExamples, UserCodeError) as problem:
            return problem
        return None

    def _refuse_cause(self, loader: ApiLoader, failed: CallTree, problem: StartError) -> bool:
        """Refuse a version that a failed try has used, if the try passes with an earlier one."""
        used = {(name, x): None for (name, _, _), x in failed.revisions.items() if x}
        for name, revision in used:
            validator = self._loaders[name].models.validator
            with closing(validator.earlier_than(revision)) as earlier:
                tries = (CallTree({name: each}) for each in islice(earlier, MAX_FALLBACKS))
                is_cause = any(self._try(loader, tree) is None for tree in tries)
            if is_cause:
                validator.report_at_start(revision, _breaks(loader.spec.name, problem))
                return True
        return False

    # While serving, the gate asks about each new version.

    def _check_callers(self, name: str, revision: Revision) -> int:
        """Run the examples of an API's callers with a new version. Count those that use it."""
        callers = (x for x in self._loaders if x in self._loaders[name].spec.callers)
        return sum(self._check_caller(x, name, revision) for x in callers if self._is_started)

    def _check_caller(self, caller: str, name: str, revision: Revision) -> int:
        loader, called = self._loaders[caller], self._api(name)
        failures, count, untraced = [], 0, called.calls_without_request
        for example, own in _examples_of(loader):
            tree = CallTree({name: revision})
            result = conclusive(example, dry_run(loader.api, example, own, tree))
            if revision in tree.revisions.values():
                count += 1
                failures += mismatch(example, result)
        try:
            raise_failures(failures, count)
        except FailedExamples as problem:
            raise _breaks(caller, problem) from None
        if loader.examples and not count and called.calls_without_request != untraced:
            raise ModelError(
                f"the examples of {caller} prove nothing, as it calls {name} from a thread of its "
                f'own; use apis["{name}"].submit, or run the thread in contextvars.copy_context()'
            )
        return count


def _examples_of(loader: ApiLoader) -> list[tuple[Example, Revision | None]]:
    """Return the project's examples for an API, and each of its latest versions' own."""
    examples: list[tuple[Example, Revision | None]] = [(each, None) for each in loader.examples]
    for versions in loader.models.models.copy().values() if loader.is_gated else ():
        if (latest := versions.latest()) and latest.revision:
            own = read_own_examples(latest.revision, latest.folder)
            examples += [(each, latest.revision) for each in own]
    return examples


def _breaks(caller: str, problem: StartError) -> FailedExamples:
    failure = FailedExamples(f"it breaks {caller}, which calls it: {problem}")
    failure.caller = caller
    return failure
