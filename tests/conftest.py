import inspect

import pytest

from harness import Pool

POOL = pytest.StashKey[Pool]()


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, **environment): runs on every rank of a job")


@pytest.fixture(autouse=True)
def world_size(request):
    return getattr(request, "param", None)


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("ranks"):
        metafunc.parametrize("world_size", mark.args, indirect=True, ids=lambda size: f"np{size}")


def close_pool(config):
    if POOL in config.stash:
        config.stash[POOL].close()
        del config.stash[POOL]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    mark = pyfuncitem.get_closest_marker("ranks")
    if mark is None:
        return None
    stash, values = pyfuncitem.config.stash, pyfuncitem.funcargs
    if POOL not in stash:
        stash[POOL] = Pool()
    arguments = {name: values[name] for name in inspect.signature(pyfuncitem.function).parameters}
    environment = {name: str(value) for name, value in mark.kwargs.items()}
    failure = stash[POOL].run(values["world_size"], environment, pyfuncitem.function, arguments)
    if failure:
        close_pool(pyfuncitem.config)
        pytest.fail(failure, pytrace=False)
    return True


def pytest_sessionfinish(session):
    close_pool(session.config)
