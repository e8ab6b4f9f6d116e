from contextlib import ExitStack

import pytest

import cortex


@pytest.fixture
def load(project):
    with ExitStack() as stack:
        spec = "predictor: {path: predictor.py}\n"
        yield lambda code, top="": stack.enter_context(cortex.load(project(spec + top, code)))
