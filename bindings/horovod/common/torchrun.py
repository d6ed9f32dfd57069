"""torchrun's store, through which the ranks that it starts find one another."""

import datetime
import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

from horovod.common import _core
from horovod.common.exceptions import HorovodInternalError

_MEETING_PLACE = ("MASTER_ADDR", "MASTER_PORT")


# Kept for good, since this process may be serving it to the others.
@functools.cache
def _connect(host: str, port: str) -> Any:
    # Where torchrun's agent does not serve it, rank 0 does, and shares it with torch.distributed.
    serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and os.environ["RANK"] == "0"
    seconds = min(_core.parse_setting("HOROVOD_START_TIMEOUT"), 1e6)
    return importlib.import_module("torch.distributed").TCPStore(
        host,
        int(port),
        is_master=serves,
        timeout=datetime.timedelta(seconds=seconds),
        wait_for_workers=False,
        multi_tenant=True,
    )


def _ask(name: str, text: str | None) -> str | None:
    host, port = (os.environ[variable] for variable in _MEETING_PLACE)
    try:
        store = _connect(host, port)
        if text is not None:
            store.set(name, text)
            store.add(f"{name}/writes", 1)
            return None
        # get() would wait for the value. PyTorch 2.1 lacks check(), and its compare_set() crashes.
        return str(store.get(name).decode()) if store.add(f"{name}/writes", 0) else None
    except (RuntimeError, ValueError) as error:
        raise HorovodInternalError(
            f"init: WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the store at MASTER_ADDR and "
            f"MASTER_PORT, {host}:{port}, cannot be used: {error}"
        ) from error


def store() -> Callable[[str, str | None], str | None] | None:
    """For the core, which calls it only under torchrun. None if there can be no such store."""
    usable = all(map(os.environ.get, _MEETING_PLACE)) and importlib.util.find_spec("torch")
    return _ask if usable else None
