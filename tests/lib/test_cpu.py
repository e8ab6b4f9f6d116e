import os

import pytest

from cortex.lib.cpu import limit_threads, threads_per_worker, usable_cpus
from cortex.lib.errors import StartError
from tests.support import models


@pytest.fixture
def host_of_64(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return lambda files: usable_cpus(models.write_files(tmp_path, files))


def test_two_workers_share_a_quota_of_two(host_of_64):
    cpus = host_of_64({"sys/fs/cgroup/cpu.max": "200000 100000\n"})
    assert (threads_per_worker(cpus, workers=2), threads_per_worker(cpus)) == (1, 2)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        ({"sys/fs/cgroup/cpu.max": "20000 100000"}, 0.2),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            {
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            1.5,
        ),
    ],
)
def test_quota(host_of_64, files, cpus):
    assert host_of_64(files) == cpus


def test_variable_beats_file_beats_quota():
    assert limit_threads({}, None, 0.2) == 1
    assert limit_threads({}, 3, 8) == 3
    assert limit_threads({"OMP_NUM_THREADS": "5"}, 3, 8) == 5
    with pytest.raises(StartError, match="OMP_NUM_THREADS: expected 1 to"):
        limit_threads({"OMP_NUM_THREADS": "many"}, None, 8)


@pytest.mark.parametrize(
    ("setting", "threads"), [("compute_threads: 1", 1), ("env: {OMP_NUM_THREADS: 3}", 3)]
)
def test_count_is_logged_and_reaches_the_model_and_user_code(project, serve, setting, threads):
    predictor = """
        import os, threadpoolctl
        AT_IMPORT = os.environ["OMP_NUM_THREADS"]

        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.options = onnx_client.session.get_session_options()

            def predict(self):
                pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
                return AT_IMPORT, self.options.intra_op_num_threads, pools
    """
    spec = f"predictor: {{path: predictor.py, model: m.onnx, {setting}}}"
    server = serve(project(spec, predictor, {"m.onnx": models.times(1)}))
    at_import, session, numpy_pools = server.predict({})
    assert (at_import, session) == (str(threads), threads)
    assert max(numpy_pools, default=1) <= threads
    assert f"compute threads: {threads} " in server.log
