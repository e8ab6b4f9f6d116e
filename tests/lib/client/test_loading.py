import pytest

from cortex.lib.client.onnx.providers import CPU, CUDA, choose_providers
from cortex.lib.errors import ModelError
from tests.support import models
from tests.support.in_process import answer


def test_gpu_is_used_when_the_runtime_has_one():
    gpu_build = ["TensorrtExecutionProvider", CUDA, CPU]
    assert choose_providers([], gpu_build) == [(CUDA, {}), (CPU, {})]
    assert choose_providers([], ["AzureExecutionProvider", CPU]) == [(CPU, {})]
    assert choose_providers([("cuda", {"device_id": "1"})], gpu_build) == [
        (CUDA, {"device_id": "1"})
    ]


def test_providers_are_a_setting(bare):
    assert answer(bare(models.times(2), "providers: cpu"), [1]) == {"y": [2]}
    with pytest.raises(ModelError, match=r'has no "abacus", only .*"CPUExecutionProvider"'):
        bare(models.times(2), "providers: [abacus]")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "cannot load m.onnx"),
        (models.times(2)[:40], "cannot load m.onnx"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
    ids=["empty", "cut", "pointer"],
)
def test_file_that_is_no_model(bare, content, problem):
    with pytest.raises(ModelError, match=problem):
        bare(content)
