"""Which MPI library is loaded. Copies of Debian's, under other names, stand in for vendors'."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from harness import LAUNCHERS, succeed
from starting.ranks import REPORTER, flux, report_of, run

LIBRARIES = Path("/usr/lib", f"{os.uname().machine}-linux-gnu")
LOADING = (
    "import ctypes, runpy, sys; ctypes.CDLL(sys.argv.pop()); runpy.run_path(%r, {}, '__main__')"
)


def test_flux_takes_either_family():
    task = flux(1, PMI_RANK="0", PMI_SIZE="1", HOROVOD_CONTROLLER="mpi")[0]
    del task["FLUX_JOB_ID"]  # Open MPI 4 would look for Flux's own library.
    for name in ("libmpi.so.40", "libmpich.so.12"):
        report = report_of(run(*REPORTER, **task, HOROVOD_MPI_LIBRARY=str(LIBRARIES / name)))
        assert report["mpi"]
        assert str((LIBRARIES / name).resolve()) in report["libraries"]


def test_crays_library_is_found_through_its_modules_variable(tmp_path):
    (tmp_path / "lib").mkdir()
    library = shutil.copy(LIBRARIES / "libmpich.so.12", tmp_path / "lib" / "libmpi_gnu_123.so.12")
    done = run(*REPORTER, PALS_RANKID="0", PMI_SIZE="1", CRAY_MPICH_DIR=str(tmp_path))
    assert report_of(done)["libraries"] == [str(library)]


@pytest.mark.parametrize(
    ("original", "name"),
    [("libmpich.so.12", "libmpi_intel.so.12"), ("libmpi.so.40", "libmpi_ibm.so.3")],
)
def test_a_vendors_library_that_is_loaded_is_the_one(original, name, tmp_path):
    library = shutil.copy(LIBRARIES / original, tmp_path / name)
    done = run(sys.executable, "-c", LOADING % REPORTER[1], library, HOROVOD_CONTROLLER="mpi")
    assert report_of(done)["libraries"] == [str(library)]


def test_a_library_of_a_third_abi_is_refused(tmp_path):
    library = tmp_path / "libmpi.so"
    source = "int MPI_Init_thread(void) { return 0; }"
    succeed("cc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=source)
    done = run(*REPORTER, HOROVOD_CONTROLLER="mpi", HOROVOD_MPI_LIBRARY=str(library))
    assert f"ValueError: init: {library} has neither Open MPI's ABI nor MPICH's" in done.stderr


def test_libraries_that_default_to_one_thread_are_told_otherwise_unless_the_user_has():
    done = run(*LAUNCHERS["mpich"], "-np", 1, *REPORTER, MV2_ENABLE_AFFINITY="1")
    variables = report_of(done)["variables"]
    assert variables["MPICH_MAX_THREAD_SAFETY"] == ["multiple"]
    assert variables["MV2_ENABLE_AFFINITY"] == ["1"]
