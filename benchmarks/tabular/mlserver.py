"""MLServer with mlserver-sklearn and mlserver-xgboost, and the requests that cost it least.

It is set as benchmarks/peers/on_mlserver.py says, and has one OpenMP thread. It is asked for
`predict_proba` alone, as it would run the model a second time to give the label too.
"""

from importlib import import_module

from benchmarks import contestants, environments
from benchmarks.request_formats import OPEN_INFERENCE, RequestFormat

ENVIRONMENT = "mlserver-tabular"
# The module and the package of each library that must have the version that ours has.
_LIBRARIES = {"sklearn": "scikit-learn"} | {x: x for x in ("numpy", "scipy", "pandas", "xgboost")}
# The size and the wait in ms. Of sizes from 8 to 64 and waits from 1 to 50, none did better for
# 32 callers. The batch fills before the wait ends.
BATCHING = 32, 50
_OUTPUTS = [{"name": "predict_proba"}]


class _Probabilities(RequestFormat):
    def expected(self, answer):
        return list(answer["probabilities"][0].values())


def _frame(record):
    """A pipeline picks its columns by name, so it needs a data frame: an input for each column."""
    inputs = [
        {"name": name, "shape": [1, 1], "data": [value]}
        | ({"datatype": "BYTES"} if isinstance(value, str) else {"datatype": "FP64"})
        for name, value in record.items()
    ]
    return {"parameters": {"content_type": "pd"}, "inputs": inputs, "outputs": _OUTPUTS}


def _tensor(record):
    """One tensor spares MLServer and XGBoost the making and reading of a data frame."""
    row = {"name": "x", "shape": [1, len(record)], "datatype": "FP32", "data": [*record.values()]}
    return {"inputs": [row], "outputs": _OUTPUTS}


# By model, the runtime and its request.
RUNTIMES = {
    "forest": ("mlserver_sklearn.SKLearnModel", _frame),
    "xgboost": ("mlserver_xgboost.XGBoostModel", _tensor),
}


def install():
    same = [f"{package}=={import_module(x).__version__}" for x, package in _LIBRARIES.items()]
    environments.install(ENVIRONMENT, same)


def contestant(model, workload):
    """Return MLServer at its best for that workload. Batching would only delay a lone caller."""
    runtime, request = RUNTIMES[model]

    def launcher(launch):
        command, variables = contestants.mlserver(launch, ENVIRONMENT, runtime)
        return command, variables | {"MLSERVER_MODEL_URI": launch.model, "OMP_NUM_THREADS": 1}

    return contestants.Contestant(
        "MLServer",
        launcher,
        _Probabilities(OPEN_INFERENCE.path, request, OPEN_INFERENCE.marker),
        batching={workload.name: BATCHING} if workload.connections > 1 else {},
        workloads=(workload.name,),
    )
