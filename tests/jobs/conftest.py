import pytest

from tests.jobs.inputs.reading import Files


@pytest.fixture
def files(tmp_path):
    return lambda named, **options: Files(tmp_path, named, **options)


@pytest.fixture
def read(files):
    """Return a function that gives the payloads that a predictor would get from one file."""
    return lambda data, name="a.csv", **options: files({name: data}, **options).payloads()


@pytest.fixture
def fault(files):
    """Return a function that gives the reason why one file is refused."""
    return lambda data, name="a.csv", **options: files({name: data}, **options).fault(name)
