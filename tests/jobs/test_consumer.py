"""Slow work, dead workers, duplicates and bad messages, on each queue."""

import pickle
import signal

from cortex.jobs.status import job_status
from tests.support.jobs import both_queues, counted, doubled, json_lines
from tests.support.process import eventually


@both_queues
def test_work_that_outlasts_its_lease_is_done_once(job_project):
    job = job_project.submit([{"n": 0, "takes": 6}], "--workers", 2)
    assert job.wait() == 0, job.log
    assert (job_project.notes(), job_project.results()) == ([0, "complete"], doubled(1))


@both_queues
def test_dead_workers_batch_is_taken_over_and_the_job_waits_for_it(job_project):
    first = job_project.worker()
    job = job_project.submit([{"n": 0, "wait": 1}, {"n": 1}], "--batch-size", 1, "--workers", 0)
    first.expect("waiting for the latch: 0")
    second, round = job_project.worker(), job_project.stored().latest()
    eventually(lambda: round.progress.count().batches == 1)
    first.popen.kill()
    second.expect("waiting for the latch: 0")
    assert (job_status(round)["status"], job_project.notes()) == ("status_running", [0, 1, 0])
    job_project.open_latch()
    assert job.wait() == 0, job.log
    assert (job_project.notes(), job_project.results()) == ([0, 1, 0, "complete"], doubled(2))
    assert second.stop() == 0


@both_queues
def test_duplicate_leaves_one_result_and_counts_once(job_project, statsd):
    job = job_project.submit([{"n": 0, "wait": 1}], "--workers", 0)
    round = job_project.stored().latest()
    message = (queue := round.queue.open()).receive(60, 20)
    queue.send([message.body])
    queue.hide(message, 0)
    worker = job_project.worker("--workers", 2)
    eventually(lambda: job_project.notes() == [0, 0])
    job_project.open_latch()
    assert (job.wait(), worker.stop()) == (0, 0), job.log
    assert (job_project.notes(), job_project.results()) == ([0, 0, "complete"], doubled(1))
    assert job_status(round)["batch_metrics"]["succeeded"] == 1
    tags = f"|c|#APIName:api,JobID:{round.job.id}"
    counts = [line for line in statsd.rest() if "|c" in line]
    assert counts == [f"Succeeded:1{tags}", f"RowsSucceeded:1{tags}"]


@both_queues
def test_failures_are_bounded_kept_and_can_be_retried(job_project):
    rows = [{"n": 0}, "{not json", {"n": 2, "raise": "no good"}, {"n": 3}]
    job = job_project.submit(rows, "--batch-size", 1)
    assert job.wait() == 1, job.log
    assert "rows: 2 of 4 succeeded, 2 failed" in job.log
    assert job_project.notes() == [0, 2, 2, 2, 3, "complete"]
    unread, raised = json_lines(job_project.job("failures", job_project.output))
    assert (unread["row"], unread["input"], "JSON" in unread["error"]) == (1, "{not json", True)
    assert raised == {"row": 2, "error": "ValueError: no good", "input": rows[2]}

    job_project.stop_failing()
    retry = job_project.job("retry", job_project.output)
    assert retry.wait() == 1, retry.log
    assert "rows: 3 of 4 succeeded, 1 failed" in retry.log
    assert job_project.notes()[6:] == [2, "complete"]
    assert [each.get("result") for each in job_project.results()] == [0, None, 4, 6]


def test_row_that_kills_the_predictor_fails_alone(job_project):
    job = job_project.submit([{"n": 0}, {"n": 1, "exit": 9}, {"n": 2}])
    assert job.wait() == 1, job.log
    good, bad, last = job_project.results()
    assert [good, last] == doubled(3)[::2]
    assert bad["error"].startswith("the predictor's process") and "9" in bad["error"]


def test_interrupted_job_goes_on_with_the_same_command(job_project):
    rows = [*counted(2), {"n": 2, "wait": 1}, {"n": 3}]
    job = job_project.submit(rows, "--batch-size", 1)
    job.expect("waiting for the latch: 2")
    job.popen.send_signal(signal.SIGINT)
    assert job.wait() == 130, job.log
    job_project.open_latch()
    again = job_project.submit(None, "--batch-size", 1)
    assert again.wait() == 0, again.log
    assert (job_project.notes(), job_project.results()) == ([0, 1, 2, 2, 3, "complete"], doubled(4))

    other = job_project.submit(counted(1))
    assert other.wait() == 1
    assert "which had other input or options" in other.log
    assert job_project.results() == doubled(4)


def test_predictor_that_finds_the_disk_full_uses_up_no_try(job_project):
    job = job_project.spec(jobs="max_tries: 1").submit([{"n": 0, "fill": 1}])
    job.expect("work is paused: the predictor has found a disk full")
    job_project.stop_failing()
    assert (job.wait(), job_project.results()) == (0, doubled(1))


LOAD_MODEL = """
import os, types
if "NEVER_LOADS" in os.environ:
    print("loading for ever", flush=True)
    os.read(os.pipe()[0], 1)
model = types.SimpleNamespace(predict=lambda rows: [2 * each for each in rows])
"""


class Model:
    """Is unpickled as the model that LOAD_MODEL makes."""

    def __reduce__(self):
        return eval, (f"exec({LOAD_MODEL!r}, names := {{}}) or names['model']",)


def test_worker_whose_model_never_loads_leaves_the_input_to_others(job_project):
    (job_project.folder / "m.pkl").write_bytes(pickle.dumps(Model()))
    job_project.spec(code="predictor: {model: m.pkl}")
    job = job_project.submit([[1], [2]], "--allow-pickle", env={"NEVER_LOADS": "1"})
    job.expect("loading for ever")
    round = job_project.stored().latest()
    job_project.worker("--allow-pickle")
    eventually(round.ended)
    assert [each["result"]["prediction"] for each in job_project.results()] == [2, 4]
