import os

import pytest

from cluster.testbed import Testbed, why_unavailable


@pytest.fixture(scope="session")
def testbed():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with Testbed(3) as hosts:
        yield hosts
