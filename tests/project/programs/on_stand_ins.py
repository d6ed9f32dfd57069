"""Runs a sample that is written for GPUs on the stand-ins: `python on_stand_ins.py SAMPLE`."""

import runpy
import sys

import torch

from gpu import pretence

pretence.install()
torch.cuda.set_device = lambda index: None
torch.nn.Module.cuda = torch.Tensor.cuda = lambda self: self
runpy.run_path(sys.argv.pop(1), run_name="__main__")
