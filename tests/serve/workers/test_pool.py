import pytest

from cortex.serve.workers.pool import Seat, Standing, State, next_seat, pause_after

NOW, PATIENCE = 100.0, 30.0


def worker(seat, state="SERVING", generation=1, since=90.0, retiring=None):
    return Standing(seat, generation, since, State[state], retiring)


OLD = [worker(0, generation=0), worker(1, generation=0, since=80)]


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        ([worker(0), worker(1)], None),
        ([worker(0)], 1),
        ([worker(0, "LOADING")], 1),
        ([worker(0), worker(1, "LEAVING")], 1),
        ([worker(0), worker(1, retiring="memory")], 1),
        (OLD, 1),
        ([*OLD, worker(1, "LOADING")], None),
        ([OLD[0], worker(1), worker(1, "LEAVING")], None),
        ([OLD[0], worker(1), worker(1, "LEAVING", since=60)], 0),
        ([OLD[0], worker(1), *[worker(1, "LEAVING", since=0)] * 5], None),
        ([worker(1), *[worker(1, "LEAVING")] * 6], 0),
        ([worker(1), *[worker(1, "LEAVING")] * 7], None),
    ],
)
def test_next_seat(workers, expected):
    assert next_seat([Seat(), Seat()], workers, 1, NOW, PATIENCE) == expected


def test_seat_that_backs_off_holds_up_no_other():
    seats = [Seat(), Seat(3, NOW + 1)]
    assert next_seat(seats, [worker(0)], 1, NOW, PATIENCE) is None
    assert next_seat(seats, OLD, 1, NOW, PATIENCE) == 0


def test_pauses_double_up_to_a_minute():
    assert list(map(pause_after, (1, 2, 3, 4, 5, 9, 5000))) == [0, 0.5, 1, 2, 4, 60, 60]
