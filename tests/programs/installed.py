"""What tests run in environments of their own: `python installed.py STEP...`.

A step is the name of a function, or NAME=ARGUMENT. The order in which libraries are loaded is often
what is tested, so each step imports what it needs, and nothing else does.
"""

import importlib
import os
import re
import runpy
import sys
from pathlib import Path


def mapped():
    """The files of the libraries that this process has loaded."""
    return {*re.findall(r"/\S+\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)}


# ---- Steps that prepare ----


def use(module):
    importlib.import_module(module)


def load(library, mode=os.RTLD_LOCAL):
    import ctypes

    ctypes.CDLL(library, mode)


def load_globally(library):
    load(library, os.RTLD_GLOBAL)


def init():
    from horovod.common import basics

    basics.init()


def run(script):
    sys.argv[:] = [script]
    runpy.run_path(script, run_name="__main__")


# ---- Jobs ----


def gather():
    from horovod.common import basics, collectives

    basics.init()
    print(collectives.allgather_object(basics.rank()))


def gather_and_look_for_torch():
    from horovod.common import basics, collectives, util

    basics.init()
    print(collectives.allgather_object(basics.rank()), util.extension_available("torch"))


def sum_with_torch():
    use("horovod.torch")
    import torch

    import horovod.torch as hvd

    hvd.init()
    print(hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item())


def sum_with_tensorflow():
    use("horovod.tensorflow")
    import tensorflow as tf

    import horovod.tensorflow as hvd

    hvd.init()
    print(tf.function(lambda: hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum))().numpy())


def sum_with_mpi4py():
    from horovod.common import basics, collectives

    basics.init()
    print(sum(collectives.allgather_object(basics.rank() + 1)))
    # These packages come only once the plugin of the back end has been loaded.
    use("mpi4py.MPI")
    use("scipy.optimize")


def sum_with_torch_first():
    import torch

    import horovod.torch as hvd

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    print(total.item(), Path(hvd.__file__).parents[2])


def sum_with_everything():
    use("horovod.torch")
    import torch
    from mpi4py import MPI

    import horovod.tensorflow
    import horovod.torch as hvd

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    assert horovod.tensorflow.allreduce(total.item()) == total.item()
    print(total.item(), MPI.COMM_WORLD.Get_size(), hvd.mpi_enabled())


def sum_and_mismatch(name):
    hvd, framework = importlib.import_module(f"horovod.{name}"), importlib.import_module(name)
    hvd.init()
    print(int(hvd.allreduce(framework.ones(1), op=hvd.Sum)[0]))
    try:
        hvd.allreduce(framework.ones(hvd.rank() + 1), name="uneven")
    except Exception as error:
        print("uneven" in str(error))


def run_a_function():
    import horovod

    def version():
        import torch

        return torch.__version__

    print(horovod.run(version, num_proc=2) == [version()] * 2)


# ---- Reports ----


def show_cxx_runtime():
    for name in ("libstdc++", "libgcc_s"):
        print(*[path for path in mapped() if name in path])


def show_displacing():
    """The libraries that came from outside though the environment has its own."""

    def has_own(path):
        soname = re.match(r".*?\.so(\.\d+)?", os.path.basename(path))[0]
        return os.path.exists(f"{sys.base_prefix}/lib/{soname}")

    print([path for path in mapped() if not path.startswith(sys.base_prefix) and has_own(path)])


def show_whether_gloo_is_the_systems():
    print(any("/usr/" in one and "gloo" in one for one in mapped()))


def show_size_in_mpi():
    print(sys.modules["mpi4py.MPI"].COMM_WORLD.size)


def show_file_of(module):
    print(sys.modules[module].__file__)


def show_whether_on_mpi_and_from(folder):
    from horovod.common import basics

    print(basics.mpi_enabled(), basics.__file__.startswith(folder))


def show_glibc():
    """Its version, and whatever the process has taken from this machine's own system."""
    systems = [one for one in mapped() if re.match("/usr|/lib", one)]
    print(os.confstr("CS_GNU_LIBC_VERSION"), systems)


def show_host_of_rank_1():
    from horovod.common import basics

    if basics.rank() == 1:
        print(os.uname().nodename, basics.cross_size(), basics.mpi_enabled())
        show_glibc()


if __name__ == "__main__":
    for step in sys.argv[1:]:
        name, *argument = step.split("=", 1)
        globals()[name](*argument)
