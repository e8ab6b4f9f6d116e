"""The limit on how often a line is logged."""

from cortex.lib.log import RateLimit


def test_burst_then_a_steady_rate_and_no_saving_up():
    now = [0.0]
    limit = RateLimit(3, 0.5, lambda: now[0])

    def allowed_at(time):
        now[0] = time
        return sum(limit.allows() for _ in range(10))

    assert list(map(allowed_at, (0, 0.25, 0.5, 1.5, 1000))) == [3, 0, 1, 2, 3]
