"""DeePMD-kit's parallel training on TensorFlow, against one process on the joint batch."""

import json
import os

import numpy as np
import pytest

from environments import variables
from harness import ROOT, succeed

BIN = ROOT / "build" / "dependants" / "deepmd" / "bin"
PROGRAMS = ROOT / "tests" / "dependants" / "programs"
TWO_RANKS = [BIN / "horovodrun", "-np", 2]
FRAMES, ATOMS, STEPS = 8, 6, 6


def write_system(folder):
    """Random frames of two kinds of atom, in DeePMD-kit's NumPy format."""
    (folder / "set.000").mkdir(parents=True)
    (folder / "type.raw").write_text("0 0 1 1 1 1\n")
    random = np.random.default_rng(0)
    arrays = {
        "box": np.tile(6 * np.eye(3).ravel(), (FRAMES, 1)),
        "coord": random.uniform(0, 6, (FRAMES, 3 * ATOMS)),
        "energy": random.normal(size=FRAMES),
        "force": random.normal(size=(FRAMES, 3 * ATOMS)),
    }
    for name, array in arrays.items():
        np.save(folder / "set.000" / name, array)


def write_input(folder, system, batch_size, steps):
    descriptor = {"type": "se_e2_a", "sel": [8, 12], "rcut_smth": 0.5, "rcut": 4.0}
    settings = {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": descriptor | {"neuron": [4, 8], "axis_neuron": 2, "seed": 1},
            "fitting_net": {"neuron": [8, 8], "seed": 1},
            "data_stat_nbatch": 1,
        },
        "learning_rate": {"type": "exp", "start_lr": 0.01, "stop_lr": 0.001, "decay_steps": 2}
        | {"scale_by_worker": "none"},
        "loss": {"type": "ener"},
        "training": {
            "training_data": {"systems": [str(system)], "batch_size": batch_size},
            "numb_steps": steps,
            "seed": 1,
        },
    }
    folder.mkdir(exist_ok=True)
    (folder / "input.json").write_text(json.dumps(settings))


def run(folder, *command):
    succeed(*command, cwd=folder, env=variables(OMP_NUM_THREADS=1, PATH=f"{BIN}:{os.defpath}"))


def variables_in(folder):
    run(folder, BIN / "python", PROGRAMS / "deepmd_weights.py", "model.ckpt", "weights.npz")
    return dict(np.load(folder / "weights.npz"))


@pytest.mark.timeout(1500)
def test_it_trains_like_one_process_and_restarts_and_freezes(tmp_path):
    system, ranks, joint = (tmp_path / name for name in ("system", "ranks", "joint"))
    write_system(system)
    train = ["train", "input.json", "--skip-neighbor-stat"]
    in_order = [BIN / "python", PROGRAMS / "deepmd_train.py", *train]
    write_input(joint, system, 4, STEPS)
    run(joint, *in_order)
    write_input(ranks, system, 2, STEPS)
    run(ranks, *TWO_RANKS, *in_order)
    actual, expected = variables_in(ranks), variables_in(joint)
    assert (sorted(actual), actual["global_step"]) == (sorted(expected), STEPS)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-7, atol=1e-9, err_msg=name)

    # The command as it is installed. Only rank 0 reads the checkpoint, so a rank that missed the
    # broadcast would take more steps.
    write_input(ranks, system, 2, 2 * STEPS)
    run(ranks, *TWO_RANKS, "--mpi", BIN / "dp", *train, "--restart", "model.ckpt")
    assert variables_in(ranks)["global_step"] == 2 * STEPS
    # The frozen model must run where Horovod's ops are not loaded.
    run(ranks, BIN / "dp", "freeze", "-o", "frozen.pb")
    run(ranks, BIN / "dp", "test", "-m", "frozen.pb", "-s", system, "-d", "tested")
    assert np.isfinite(np.loadtxt(ranks / "tested.e.out")).all()
