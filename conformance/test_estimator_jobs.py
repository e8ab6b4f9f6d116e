"""A job gives each estimator's own answers for its training rows, in each of its file formats."""

import pytest

from tests.support.saved_estimators import SAVED, check_job


@pytest.mark.parametrize("file", SAVED)
def test_job_gives_the_estimators_own_answers(launch, tmp_path, file):
    check_job(launch, tmp_path, file)
