"""Loads the op library into the TensorFlow that is installed."""

import re

import tensorflow as tf
from horovod.common.manifest import PACKAGE

PATH = str(PACKAGE / "lib" / "libhorovod_tensorflow.so")
VERSION = tuple(map(int, re.findall(r"\d+", tf.__version__)[:2]))

if VERSION < (2, 15):
    raise ImportError(f"TensorFlow is {tf.__version__}, and 2.15 or later is needed")

ops = tf.load_op_library(PATH)

# Whether this build of TensorFlow supports asynchronous kernels through its C API.
has_async_ops = hasattr(ops, "horovod_ng_allreduce_async")
