"""Uses torch.distributed once our hook has failed: `python broken_hook.py [FUNCTION ARGUMENTS]`.

The function is what makes it fail.
"""

import sys
from importlib.machinery import SourceFileLoader


def rename(module, old, new):
    """A stand-in for a later PyTorch, in one of whose modules a name has changed."""
    original = SourceFileLoader.get_code

    def get_code(self, name):
        if name != module:
            return original(self, name)
        return compile(self.get_source(name).replace(old, new), self.path, "exec")

    SourceFileLoader.get_code = get_code


def hide(module):
    sys.modules[module] = None


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except RuntimeError as error:
        return error
    return None


def use():
    import torch.distributed as dist

    print(refusal(dist.init_process_group, "horovod"))
    print(refusal(dist.init_process_group, backend="cpu:horovod,cuda:nccl"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(refusal(dist.new_group, [0], backend="horovod"))
    dist.barrier(dist.new_group([0]))
    dist.destroy_process_group()  # One of Gloo's threads that outlived Python could abort it.


if __name__ == "__main__":
    if sys.argv[1:]:
        globals()[sys.argv[1]](*sys.argv[2:])
    use()
