"""Opens saved models where we are not installed, and trains each: `python FILE KERAS PATHS`."""

import importlib
import sys

import numpy as np

sys.modules["horovod"] = None
keras = importlib.import_module(sys.argv[1])
for path in sys.argv[2:]:
    model = keras.models.load_model(path)
    model.fit(np.eye(3), np.ones(3), verbose=0)
    print(int(model.optimizer.iterations.numpy()))
