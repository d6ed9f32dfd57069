import inspect

import pytest

from harness import BACKENDS, Pool

POOLS = pytest.StashKey[dict[str, Pool]]()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="Run only the tests marked `ranks`, and all of them on this back end. Repeatable.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **environment): runs on every rank of a job")
    config.addinivalue_line("markers", "backends(*names): also runs on these back ends, or on all")
    config.stash[POOLS] = {}


@pytest.fixture(autouse=True)
def world(request):
    """The name of the back end, and the size."""
    return getattr(request, "param", None)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        also = metafunc.definition.get_closest_marker("backends")
        own = ["shm"] if also is None else dict.fromkeys(["shm", *(also.args or BACKENDS)])
        worlds = {
            f"np{size}" + f"-{name}" * (name != "shm"): (name, size)
            for name in metafunc.config.getoption("backend") or own
            for size in mark.args
        }
        metafunc.parametrize("world", worlds.values(), indirect=True, ids=worlds)


def pytest_collection_modifyitems(config, items):
    if config.getoption("backend"):
        items[:] = [item for item in items if item.get_closest_marker("ranks")]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    pools, values = pyfuncitem.config.stash[POOLS], pyfuncitem.funcargs
    name, size = values["world"]
    backend = BACKENDS[name]
    if backend.launcher not in pools:
        pools[backend.launcher] = Pool(backend.launcher)
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    environment = {name: str(value) for name, value in mark.kwargs.items()}
    failure = pools[backend.launcher].run(
        backend, size, environment, pyfuncitem.function, arguments
    )
    if failure:
        pools.pop(backend.launcher).close()
        pytest.fail(failure, pytrace=False)
    return True


def pytest_sessionfinish(session):
    for pool in session.config.stash[POOLS].values():
        pool.close()
