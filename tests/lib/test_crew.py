import threading
from queue import SimpleQueue
from time import monotonic

from cortex.lib.crew import Crew, waiting
from tests.support.process import PATIENCE


def test_room_bounds_the_requests_under_way_and_a_step_may_come_from_any_thread():
    crew, begun = Crew(lanes=4, room=2), SimpleQueue()
    tasks = [lambda at=at: begun.put(at) or True for at in range(4)]
    for task in tasks:
        crew.run(task)
    assert {begun.get(timeout=PATIENCE) for _ in range(2)} == {0, 1}
    assert (crew.withdraw(tasks[0]), crew.withdraw(tasks[2]), len(crew)) == (False, True, 1)
    crew.resume(lambda: False)
    assert begun.get(timeout=PATIENCE) == 3


def test_requests_of_one_step_do_not_starve_one_of_two():
    crew, order, queued = Crew(lanes=1, room=4), SimpleQueue(), threading.Event()

    def first_step():
        crew.resume(lambda: order.put("second step"))
        return queued.wait(PATIENCE)

    crew.run(first_step)
    for _ in range(10):
        crew.run(lambda: order.put("other"))
    queued.set()
    assert "second step" in [order.get(timeout=PATIENCE) for _ in range(2)]


def test_waiting_frees_the_lane_and_a_failure_frees_the_room():
    crew, ready, done = Crew(lanes=1, room=2), threading.Event(), threading.Event()

    def wait():
        with waiting():
            if ready.wait(PATIENCE):
                done.set()

    for task in (wait, lambda: 1 / 0, ready.set):
        crew.run(task)
    assert done.wait(PATIENCE)


def test_task_that_is_slow_unannounced_loses_the_baton():
    crew, begun, ready = Crew(lanes=2, room=2), threading.Event(), threading.Event()
    crew.run(lambda: (begun.set(), ready.wait(2 * PATIENCE))[0])
    assert begun.wait(PATIENCE)
    crew.run(ready.set)
    crew.check(monotonic() + 1)
    assert ready.wait(PATIENCE)
