"""An executor's settings."""

from collections.abc import Collection
from dataclasses import dataclass, field

from horovod.runner.common.util import secret
from horovod.runner.common.util.timeout import Timeout
from horovod.runner.elastic.discovery import HostDiscovery

Nics = Collection[str] | str | None


def list_nics(nics: Nics) -> list[str]:
    return nics.replace(",", " ").split() if isinstance(nics, str) else sorted(nics or ())


@dataclass
class MiniSettings:
    """What `create_settings` returns. The fields are Horovod's, in its order."""

    nics: Nics = None
    # These four have no effect. There is no ssh, and each job makes a key of its own.
    verbose: int = 1
    key: bytes | None = field(default_factory=secret.make_secret_key, repr=False)
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    timeout_s: float = 300  # How long a rank may be frozen or cut off.
    placement_group_timeout_s: float = 100
    elastic: bool = False  # The executor sets it.
    discovery: HostDiscovery | None = None
    # Only ElasticRayExecutor reads the rest.
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600

    @property
    def start_timeout(self) -> Timeout:
        return Timeout(self.timeout_s, "There was no sign of {activity} within timeout_s")

    def variables(self) -> dict[str, str]:
        nics = ",".join(list_nics(self.nics))
        variables = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(self.timeout_s)}
        return variables | ({"HOROVOD_GLOO_IFACE": nics} if nics else {})
