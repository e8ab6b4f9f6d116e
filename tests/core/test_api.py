"""`Api.submit`, with no protocol in front of it."""

import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from cortex.core.api import Api
from cortex.core.context import PREDICT, Handler, RequestContext, call
from cortex.core.drift import DriftMonitor
from cortex.core.executor import Executor
from cortex.core.predictor.base import Predictor
from cortex.lib.errors import TimedOut, UnknownModel, UnknownOperation
from cortex.models.context import current_context
from cortex.models.registry import ModelRegistry
from cortex.models.version import ModelVersion


class NineAndTen:
    def acquire(self, asked, holder, chosen):
        return ModelVersion("m", "9" if self.is_loaded(asked) and asked == "9" else "10", Path())

    def is_loaded(self, asked):
        if asked.lower() not in ("9", "10", "latest"):
            raise UnknownModel(asked)
        return True


MODELS = ModelRegistry(SimpleNamespace(name="m", predictor=SimpleNamespace(models=None)))
MODELS.single, MODELS.models["m"] = "m", NineAndTen()


def api_of(run, has_code=True):
    handler = Handler(lambda context: context.id, run)
    predictor = Predictor(handlers={PREDICT: handler}, model="m", has_code=has_code)
    spec = SimpleNamespace(
        name="m",
        calls=(),
        batching=None,
        tracker=None,
        limits=SimpleNamespace(timeout=None),
        predictor=SimpleNamespace(threads=1, models=None, tf_serving=None),
    )
    recorder = SimpleNamespace(record_batch=None, track=None)
    drift = DriftMonitor(spec, MODELS, recorder, is_job=False)
    return Api(
        spec, predictor, Executor(spec, recorder, has_code=has_code), MODELS, recorder, drift
    )


@pytest.mark.parametrize("has_code", [False, True])
@pytest.mark.parametrize(("asked", "used"), [(None, "10"), ("9", "9"), ("LATEST", "10")])
def test_latest_means_the_version_that_the_call_is_pinned_to(has_code, asked, used):
    api = api_of(lambda _: current_context().acquire(MODELS, "m").version, has_code)
    result = call(api.submit, RequestContext(version=asked))
    assert (result.value, result.version) == (used, used)
    assert current_context().pins == {}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"model": "other"}, UnknownModel),
        ({"version": "8"}, UnknownModel),
        ({"operation": "feedback"}, UnknownOperation),
        ({"deadline": 0.001}, TimedOut),
    ],
)
def test_refused_before_user_code_runs(options, error):
    with pytest.raises(error):
        call(api_of(pytest.fail).submit, RequestContext(**options))


def test_value_is_serialised_on_the_thread_that_made_it():
    api = api_of(lambda _: threading.get_ident())
    context = RequestContext(serialise=lambda thread: thread == threading.get_ident())
    assert call(api.submit, context).value is True


def test_work_that_timed_out_while_waiting_is_never_started():
    release, ran = threading.Event(), []
    api = api_of(lambda name: (ran.append(name), release.wait(60)))
    api.submit(RequestContext(id="busy"))
    with pytest.raises(TimedOut):
        call(api.submit, RequestContext(id="late", deadline=time.monotonic() + 0.01))
    release.set()
    call(api.submit, RequestContext(id="next"))
    assert ran == ["busy", "next"]


def test_only_the_first_outcome_is_delivered():
    began, release, outcomes = threading.Event(), threading.Event(), []
    api = api_of(lambda _: (began.set(), release.wait(60)))
    context = RequestContext(on_done=[lambda _, outcome: outcomes.append(outcome)])
    api.submit(context)
    began.wait(60)
    assert [context.cancel(error := TimedOut()), context.cancel(TimedOut())] == [True, False]
    release.set()
    call(api.submit, RequestContext())
    assert outcomes == [error]
