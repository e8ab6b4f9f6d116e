"""The waist, with no protocol in front of it."""

import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from cortex.lib.api import Api
from cortex.lib.call import PREDICT, Request
from cortex.lib.context import current_context
from cortex.lib.errors import TimedOut, UnknownModel, UnknownOperation
from cortex.lib.model.catalogue import Catalogue, ModelVersion
from cortex.lib.predictor.base import Hook, Predictor
from cortex.lib.slots import Slots


class NineAndTen:
    def lease(self, asked, holder, chosen):
        return ModelVersion("m", "9" if self.is_loaded(asked) and asked == "9" else "10", Path())

    def is_loaded(self, asked):
        if asked.lower() not in ("9", "10", "latest"):
            raise UnknownModel(asked)
        return True


CATALOGUE = Catalogue({"m": NineAndTen()})


def api_of(run, slots=None):
    hook = Hook(lambda request, context: request.id, run)
    predictor = Predictor({PREDICT: hook}, slots, "m", None, None)
    return Api(
        SimpleNamespace(
            name="m",
            batching=None,
            limits=SimpleNamespace(timeout=None),
            predictor=SimpleNamespace(threads=1, models=None),
        ),
        {"m": predictor},
        CATALOGUE,
        SimpleNamespace(record=None, record_batch=None, track=lambda value: ()),
    )


@pytest.mark.parametrize("slots", [None, Slots(1)])
@pytest.mark.parametrize(("asked", "used"), [(None, "10"), ("9", "9"), ("LATEST", "10")])
def test_latest_means_the_version_that_the_call_is_pinned_to(slots, asked, used):
    api = api_of(lambda _: current_context().lease(CATALOGUE, "m").version, slots)
    request = Request(None, "id", version=asked)
    for result in (api.call(request), api.submit(request).result()):
        assert (result.value, result.version) == (used, used)
    assert current_context().pins == {}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"model": "other"}, UnknownModel),
        ({"version": "8"}, UnknownModel),
        ({"operation": "feedback"}, UnknownOperation),
        ({"deadline": 0.0}, TimedOut),
    ],
)
def test_refused_before_user_code_runs(options, error):
    with pytest.raises(error):
        api_of(pytest.fail).call(Request(None, "id", **options))


def test_value_is_serialised_before_the_slot_is_given_up():
    api = api_of(lambda _: threading.get_ident(), Slots(1))
    request = Request(None, "id", serialise=lambda thread: thread == threading.get_ident())
    assert api.call(request).value is True


def test_work_that_timed_out_while_waiting_is_never_started():
    release, ran = threading.Event(), []
    api = api_of(lambda name: (ran.append(name), release.wait(60)), Slots(1))
    busy = api.submit(Request(None, "busy"))
    with pytest.raises(TimedOut):
        api.call(Request(None, "late", deadline=time.monotonic() + 0.01))
    release.set()
    busy.result()
    api.call(Request(None, "next"))
    assert ran == ["busy", "next"]
