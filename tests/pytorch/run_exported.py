"""Checks the exported models in a folder against their recorded results, without this library."""

import sys
from pathlib import Path

import torch

sys.modules["horovod"] = None
folder = Path(sys.argv[1])
x, expected = torch.load(folder / "example")
for path in sorted(folder.glob("*.*")):
    if path.suffix == ".jit":
        model = torch.jit.load(str(path))
    elif path.suffix == ".pt2":
        model = torch.export.load(path).module()
    else:
        model = torch.load(path, weights_only=False)
    torch.testing.assert_close(model(x), expected)
    print(path.stem)
