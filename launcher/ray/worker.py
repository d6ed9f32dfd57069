"""The actor that is one rank."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from horovod.common import basics
from horovod.runner.transport import sockets
from horovod.runner.transport.auth_tcp import Ticket
from horovod.runner.transport.tunnel import Tunnel


class BaseHorovodWorker:
    """The actor that is one rank. An executor makes these, and calls their methods."""

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        self._error: Exception | None = None
        os.environ.update(HOROVOD_RANK=str(world_rank), HOROVOD_SIZE=str(world_size))

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[str]:
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def gpu_ids_of_node(self, count: int) -> list[str]:
        """The ids of the `count` GPUs that Ray has on this node."""
        # Ray has overwritten the CUDA_VISIBLE_DEVICES of its raylet, and keeps it only here.
        visible = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
        return [str(gpu) for gpu in visible or range(count)][:count]

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def connect(self, ticket: Ticket, number: int, variables: Sequence[str]) -> None:
        """Forwards the driver's services to this actor, and puts each address in its variable."""
        descriptor = ticket.connect(number).detach()
        tunnel = Tunnel(descriptor, descriptor)
        for variable in variables:
            listener, os.environ[variable] = sockets.listen("ray")
            tunnel.offer(listener)
        os.environ[sockets.KEY_VARIABLE] = ticket.key
        sockets.start_thread(tunnel.run)

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if executable_cls is not None:
            arguments, keywords = executable_args or (), executable_kwargs or {}
            self.executable = self.execute(lambda _: executable_cls(*arguments, **keywords))

    def execute(self, func: Callable[[Any], Any], is_watched: bool = True) -> Any:
        """Unless the driver watches this call, an exception shuts the rank down, to free others."""
        try:
            return func(self.executable)
        except Exception as error:
            self._error = error
            if not is_watched:
                self.abandon()
            raise

    def abandon(self) -> None:
        basics.leave(self._error)

    def run_elastically(self, func: Callable[[Any], Any]) -> tuple[int, Any] | None:
        """The worker's last rank and its result; or None if it was dismissed."""
        try:
            result = self.execute(func, is_watched=False)
        except SystemExit as request:
            if request.code:
                raise RuntimeError(f"the function called sys.exit({request.code!r})") from None
            return None
        finally:
            basics.shutdown()
        return int(os.environ["HOROVOD_RANK"]), result
