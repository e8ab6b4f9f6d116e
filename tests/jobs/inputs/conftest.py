import pytest

from tests.jobs.inputs.reading import Files


@pytest.fixture
def files(tmp_path):
    return lambda named, **order: Files(tmp_path, named, **order)


@pytest.fixture
def read(files):
    """What a predictor would get from one file."""
    return lambda data, name="a.csv", **order: files({name: data}, **order).payloads()


@pytest.fixture
def fault(files):
    """Why one file is refused, after its name."""
    return lambda data, name="a.csv", **order: files({name: data}, **order).fault(name)
