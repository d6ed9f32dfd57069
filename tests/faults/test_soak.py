import pytest

from faults.soak import soak


@pytest.mark.wide
def test_a_few_of_the_soaks_jobs():
    assert [problem for result in soak(range(4), 2) for problem in result.problems] == []
