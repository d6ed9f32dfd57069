import inspect
import signal

import pytest

from harness import BACKENDS, OTHER_BACKENDS, Pool

BY_NAME = BACKENDS | OTHER_BACKENDS
# The folders and files of one of the two groups that run side by side, for about equally long.
COMPUTING = {"pytorch", "gpu", "tf", "test_ray", "test_spark", "test_elastic_keras"}
POOLS = pytest.StashKey[dict[tuple, Pool]]()


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BY_NAME,
        help="Run only the tests marked `ranks`, and all of them on this back end. Repeatable.",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **environment): runs on every rank of a job")
    config.addinivalue_line("markers", "backends(*names): also runs on these back ends, or on all")
    config.addinivalue_line("markers", "only_on(*names): runs on no other back end")
    config.addinivalue_line("markers", "on_cpu: is about what only the CPU's back ends do")
    config.stash[POOLS] = {}
    # As a background job we ignore this, and so would the launchers that tests interrupt.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)


@pytest.fixture(autouse=True)
def world(request):
    """The name of the back end, and the size."""
    return getattr(request, "param", None)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        also = metafunc.definition.get_closest_marker("backends")
        own = ["shm"] if also is None else dict.fromkeys(["shm", *(also.args or BACKENDS)])
        only = metafunc.definition.get_closest_marker("only_on")
        names = only.args if only else metafunc.config.getoption("backend") or own
        if metafunc.definition.get_closest_marker("on_cpu"):
            names = [name for name in names if BY_NAME[name].tensors == "cpu"]
        # `make test` gives the further back ends one size, and `make test-all` the others.
        usual = 3 if 3 in mark.args else mark.args[0]
        has_all_sizes = only or metafunc.config.getoption("backend")
        worlds = [
            pytest.param(
                (name, size),
                id=f"np{size}" + f"-{name}" * (name != "shm"),
                marks=() if has_all_sizes or name == "shm" or size == usual else pytest.mark.slow,
            )
            for name in names
            for size in mark.args
        ]
        metafunc.parametrize("world", worlds or [None], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        computes = COMPUTING & {item.path.parent.name, item.path.stem}
        item.add_marker(pytest.mark.xdist_group("ranks" if computes else "jobs"))
    if config.getoption("backend"):
        items[:] = [
            item
            for item in items
            if item.get_closest_marker("ranks")
            and item.callspec.params["world"]
            and not item.get_closest_marker("only_on")
        ]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    pools, values = pyfuncitem.config.stash[POOLS], pyfuncitem.funcargs
    name, size = values["world"]
    backend = BY_NAME[name]
    if backend.pool not in pools:
        pools[backend.pool] = Pool(*backend.pool)
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    environment = {name: str(value) for name, value in mark.kwargs.items()}
    failure = pools[backend.pool].run(backend, size, environment, pyfuncitem.function, arguments)
    if failure:
        pools.pop(backend.pool).close()
        pytest.fail(failure, pytrace=False)
    return True


def pytest_sessionfinish(session):
    for pool in session.config.stash[POOLS].values():
        pool.close()
