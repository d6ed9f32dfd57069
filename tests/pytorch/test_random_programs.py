"""Seeded programs of collectives, submitted in another order on each rank, against NumPy."""

import os
import random
import time

import numpy as np
import pytest
import torch

import horovod.torch as hvd

SEEDS = int(os.environ.get("TEST_SEEDS", "4"))
DTYPES = ["int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64"]
UFUNCS = {hvd.Sum: np.add, hvd.Min: np.minimum, hvd.Max: np.maximum, hvd.Product: np.multiply}


def reference(arrays, op):
    dtype = arrays[0].dtype
    wide = np.stack(arrays).astype("float32" if dtype == "float16" else dtype)
    if op != hvd.Average:
        return UFUNCS[op].reduce(wide, dtype=wide.dtype).astype(dtype)
    if dtype.kind in "iu":
        return np.trunc(wide.sum(0, dtype="int64") / len(arrays)).astype(dtype)
    return (wide.sum(0) / len(arrays)).astype(dtype)


def make_call(shared, process_set, name):
    """Returns a function that starts this rank's part, and what it must give."""
    ranks = process_set.ranks
    me = ranks.index(hvd.rank()) if process_set.included() else 0
    kind = shared.choice(["allreduce", "allgather", "broadcast", "alltoall", "reducescatter"])
    count = int(shared.integers(1, 4)) if kind not in ("broadcast", "alltoall") else 1
    dtypes = shared.choice(DTYPES, count)
    op = int(shared.choice([0, 1, 5] if "complex64" in dtypes else [0, 1, 3, 4, 5]))
    root = int(shared.integers(len(ranks)))
    splits = shared.integers(0, 9, (len(ranks), len(ranks)))
    inputs, expected = [], []
    for dtype in dtypes:
        rows, *tail = shared.integers(0, 12, shared.integers(1, 4))
        each = {"allgather": splits[0], "alltoall": splits.sum(1)}.get(kind, [rows] * len(ranks))
        arrays = [shared.integers(-3, 4, (n, *tail)).astype(dtype) for n in each]
        inputs.append(torch.from_numpy(arrays[me].copy()))
        if shared.integers(0, 3, hvd.size())[hvd.rank()] == 0:
            inputs[-1] = inputs[-1].transpose(0, -1).contiguous().transpose(0, -1)
        if kind == "allgather":
            expected.append(np.concatenate(arrays))
        elif kind == "broadcast":
            expected.append(arrays[root])
        elif kind == "alltoall":
            parts = [np.split(a, np.cumsum(splits[s]))[me] for s, a in enumerate(arrays)]
            expected += [np.concatenate(parts), splits[:, me].astype("int32")]
        else:
            total = reference(arrays, op)
            expected.append(total if kind == "allreduce" else np.array_split(total, len(ranks))[me])
    suffix = "_" if shared.integers(2) and kind in ("allreduce", "broadcast") else ""
    options = {"name": name, "process_set": process_set}
    options |= {"op": op} if "reduce" in kind else {}
    extra = {"broadcast": [ranks[root]], "alltoall": [splits[me]]}.get(kind, [])
    function = getattr(hvd, f"{'grouped_' * (count > 1)}{kind}_async{suffix}")
    return lambda: function(inputs if count > 1 else inputs[0], *extra, **options), expected


@pytest.mark.ranks(1, 2, 3, 4, 5)
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.backends("shm+gloo", "shm+mpi")
def test_random_program(seed):
    shared, own = np.random.default_rng(seed), random.Random(f"{seed}-{hvd.rank()}")
    size = hvd.size()
    hvd.shutdown()
    os.environ["HOROVOD_SHM_CHUNK_BYTES"] = str(shared.choice([16, 48, 200, 4096]))
    os.environ["HOROVOD_NETWORK_CHUNK_BYTES"] = str(shared.choice([100, 1000, 1 << 20]))
    os.environ["HOROVOD_FUSION_THRESHOLD"] = str(shared.choice([0, 300, 1 << 20]))
    hvd.init(comm=range(size))
    subsets = {tuple(np.flatnonzero(shared.integers(0, 2, size))) for _ in range(3)}
    sets = [hvd.add_process_set(s) for s in sorted(subsets) if 0 < len(s) < size]
    sets.append(hvd.global_process_set)

    for _ in range(4):
        calls = []
        for number in range(30):
            process_set = sets[shared.integers(len(sets))]
            call = make_call(shared, process_set, f"call {number}")
            if process_set.included():
                calls.append(call)
        own.shuffle(calls)
        started = []
        for start, expected in calls:
            started.append((start(), expected))
            if own.random() < 0.2:
                time.sleep(own.random() * 0.003)
            if own.random() < 0.1:
                hvd.poll(own.choice(started)[0])
        own.shuffle(started)
        for handle, expected in started:
            result = hvd.synchronize(handle)
            results = result if isinstance(result, tuple) else [result]
            for tensor, array in zip(results, expected, strict=True):
                assert (tensor.numpy().dtype, tensor.shape) == (array.dtype, array.shape)
                # NumPy divides a complex number by multiplying, which rounds differently.
                np.testing.assert_allclose(tensor.numpy(), array, 2e-7 * (array.dtype.kind == "c"))
