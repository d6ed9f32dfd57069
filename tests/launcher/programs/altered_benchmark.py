"""horovod-benchmark with something changed: `python altered_benchmark.py FUNCTION ARGUMENTS`.

The function's arguments come first, and the benchmark's flags follow them.
"""

import sys
import types


def spoil(fault):
    """On rank 1, the timed calls of one size leave a "wrong bit", or lead to its "death"."""
    from horovod.common import basics
    from horovod.runner.benchmark.cpu import CpuAllreduce

    def repeat(self, times, real=CpuAllreduce.repeat):
        real(self, times)
        if basics.rank() == 1 and len(self.input) == 512 and times == 2:
            assert fault != "death"
            self.output()[-4] ^= 1

    CpuAllreduce.repeat = repeat


def run(flags):
    from horovod.runner.benchmark.command import run_commandline

    sys.argv[1:] = flags
    run_commandline()


def as_a_spoilt_rank(fault, *flags):
    spoil(fault)
    run(flags)


def with_spoilt_ranks(fault, *flags):
    from horovod.runner.benchmark import started

    first = f"import runpy; runpy.run_path({__file__!r})['spoil']({fault!r}); "
    real = started.python_command
    started.python_command = lambda rest: real(first + rest)
    run(flags)


def without_pytorch(*flags):
    sys.modules["torch"] = None
    run(flags)


def on_stand_ins(*flags):
    import torch

    from gpu import pretence

    pretence.install()
    torch.Tensor.cuda = torch.Tensor.clone
    torch.cuda.is_available = torch.cuda.device_count = lambda: 1
    torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
    stream_of = torch._C._cuda_getCurrentRawStream
    torch.cuda.current_stream = lambda gpu: types.SimpleNamespace(cuda_stream=stream_of(gpu))
    from horovod.runner.benchmark.command import main

    sys.argv[1:] = flags
    assert main() == 0
    assert pretence.count("ncclAllReduce") >= 12


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
