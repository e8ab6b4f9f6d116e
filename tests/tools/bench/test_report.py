import pytest
from msgspec.structs import astuple

from cortex.tools.bench.load import LoadSettings, LoadStats
from cortex.tools.bench.report import make_report, read_totals


def metrics(count, model=3):
    stages = {"decode": 1, "queue": 2, "predict": 4, "model": model, "encode": 0.5}
    lines = [
        f'cortex_request_duration_seconds_count{{api="a"}} {count}',
        f'cortex_request_duration_seconds_sum{{api="a"}} {count * 0.008}',
        f'cortex_batch_size_count{{api="a"}} {count / 4}',
        f'cortex_batch_size_sum{{api="a"}} {count}',
    ]
    for stage, ms in stages.items():
        lines.append(f'cortex_stage_duration_seconds_sum{{stage="{stage}"}} {count * ms / 1000}')
    return read_totals("\n".join(lines).encode())


def report(before, after, **facts):
    stats = LoadStats()
    for _ in range(100):
        stats.add_success(0.010, delay=0)
    vars(stats).update({"sent": 100, "seconds": 1} | facts)
    return make_report("url", LoadSettings(1, 0, 1), stats, before, after)


def test_parts_add_up_to_the_mean_latency():
    found = report(metrics(7), metrics(107))
    assert astuple(found.breakdown_ms) == (0, 1, 2, 1, 3, 0.5, 0.5, 2)
    assert "batch size  4.0" in found.as_text()


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        ({}, read_totals(b"cortex_batch_size_sum{ <html>"), "no Cortex metrics"),
        ({}, metrics(100), "readings of /metrics failed"),
        (metrics(0), metrics(200), "other traffic"),
        (metrics(0), metrics(105), "requests that failed"),
        (metrics(0), metrics(50), "other replicas"),
        (metrics(500), metrics(100), "restarted"),
        (metrics(0), metrics(100, model=8), "overlap"),
    ],
)
def test_misleading_metrics_are_not_shown(before, after, why):
    found = report(before, after, sent=110)
    assert found.breakdown_ms is None
    assert why in found.as_text()


@pytest.mark.parametrize(
    ("facts", "warning"),
    [
        ({"cpu_share": 0.95}, "95% of a core"),
        ({"cpu_share": 0.5, "starved_share": 0.4}, "waited for a core"),
        ({"late": 5}, "short of CPU"),
    ],
)
def test_generator_warns_when_it_is_the_bottleneck(facts, warning):
    assert not report({}, {}).warnings
    assert warning in report({}, {}, **facts).as_text()


def test_percentiles_are_within_a_thousandth():
    stats = LoadStats()
    for ms in range(1, 1001):
        stats.add_success(ms / 1000, delay=0)
    assert list(map(stats.percentile, (50, 99, 100))) == pytest.approx([0.5, 0.99, 1], rel=1e-3)
