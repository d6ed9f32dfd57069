"""The collectives inside `jit_compile=True`, as calls of native/xla_handler.cc."""

import ctypes
import functools
import importlib.util
import weakref
from typing import Any

import tensorflow as tf
from horovod.common import process_sets
from horovod.common.constants import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from horovod.tensorflow import _library
from horovod.tensorflow._call import NAMES, Call
from horovod.tensorflow._internals import call_xla_module, current_graph

_ELEMENTS = {
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bool": "i1",
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}

# The name of each graph's last token. The tensor itself would keep its graph alive.
_tokens: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


@functools.cache
def why_unusable() -> str:
    if _library.VERSION < (2, 19):
        return "it is older than 2.19"
    register = ctypes.CDLL(_library.PATH).hvd_register_xla_handler
    register.restype = ctypes.c_char_p
    return str(register().decode())


def keep_keras_from_choosing_it() -> None:
    """Keras 3 turns XLA on by itself where it sees a GPU."""
    if why_unusable() and importlib.util.find_spec("keras"):
        import keras

        if hasattr(keras.Model, "_resolve_auto_jit_compile"):
            keras.Model._resolve_auto_jit_compile = lambda model: False


def _types(specs: list[tf.TensorSpec]) -> list[str]:
    return [
        "tensor<" + "".join(f"{size}x" for size in spec.shape) + _ELEMENTS[spec.dtype.name] + ">"
        for spec in specs
    ]


def _row_major(specs: list[tf.TensorSpec]) -> str:
    ranks = [len(spec.shape) for spec in specs]
    return ", ".join(f"dense<{list(range(n))[::-1] or ''}> : tensor<{n}xindex>" for n in ranks)


def _module(call: Call, inputs: list[tf.TensorSpec], outputs: list[tf.TensorSpec]) -> str:
    arguments = [f"%a{index}" for index in range(len(inputs))]
    declared = ", ".join(map("{}: {}".format, arguments, _types(inputs)))
    results = ", ".join(_types(outputs))
    text = "".join(f"\\{byte:02X}" for byte in call.text())
    return f"""
        func.func public @main({declared}) -> ({results}) {{
          %r:{len(outputs)} = stablehlo.custom_call @horovod_ng({", ".join(arguments)}) {{
            api_version = 4 : i32, has_side_effect = true, backend_config = {{call = "{text}"}},
            operand_layouts = [{_row_major(inputs)}], result_layouts = [{_row_major(outputs)}]
          }} : ({", ".join(_types(inputs))}) -> ({results})
          return {", ".join(f"%r#{index}" for index in range(len(outputs)))} : {results}
        }}"""


def _check(call: Call, tensors: list[Any], splits: Any) -> None:
    remedy = "set jit_compile=False, or make this call outside the compiled function"
    problem = ""
    if why_unusable():
        problem = f"TensorFlow {tf.__version__} cannot run it, since {why_unusable()}"
        remedy += ", or install a TensorFlow from 2.19 on"
    elif splits is not None:
        problem = "with splits, the shape of its result is not known"
    for tensor in tensors:
        if tensor.dtype.name not in _ELEMENTS:
            raise TypeError(f"a tensor of {tensor.dtype.name} cannot be sent; cast it first")
        if not problem and not tensor.shape.is_fully_defined():
            problem = f"a tensor's shape is {tensor.shape}, and must be known (see tf.ensure_shape)"
    if problem:
        raise ValueError(f"{NAMES[call.collective]} inside jit_compile=True: {problem}; {remedy}")


def run(call: Call, tensors: list[Any], splits: Any) -> list[Any]:
    _check(call, tensors, splits)
    members = process_sets.by_id(call.process_set)
    size, position = len(members.ranks), members.rank() or 0
    inputs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    rows = [spec.shape[0] if len(spec.shape) else 1 for spec in inputs]
    outputs = []
    for spec, own in zip(inputs, rows, strict=True):
        first = {ALLGATHER: own * size, REDUCESCATTER: (own + size - 1 - position) // size}
        shape = [first.get(call.collective, own), *spec.shape.as_list()[1:]]
        keeps_shape = call.collective in (ALLREDUCE, BROADCAST)
        outputs.append(spec if keeps_shape else tf.TensorSpec(shape, spec.dtype))

    graph, token_spec = current_graph(), tf.TensorSpec([], tf.int32)
    token = graph.get_tensor_by_name(_tokens[graph]) if graph in _tokens else tf.constant(0)
    inputs.append(token_spec)
    outputs.append(token_spec)
    *results, token = call_xla_module(_module(call, inputs, outputs), [*tensors, token], outputs)
    _tokens[graph] = token.name
    if call.collective in (ALLGATHER, ALLTOALL):
        shares = [own if call.collective == ALLGATHER else own // size for own in rows]
        results.append(tf.constant([[share] * size for share in shares], tf.int64))
    return results
