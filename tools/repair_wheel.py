"""Turns a wheel of this machine into a manylinux one: `repair_wheel.py WHEEL FOLDER`.

auditwheel copies Gloo and the libraries that it needs into the wheel. This also keeps those apart
from the system's own copies, and adds their licences. It needs requirements/wheel.txt.
"""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PRIVATE_PREFIX = "horovod_"
FRAMEWORK = "libtensorflow_framework.so.2"  # It comes with whichever TensorFlow is installed.


def run(*command: str | Path) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


def exported_symbols(library: Path) -> set[str]:
    table = (line.split() for line in run("nm", "-D", "--defined-only", library).splitlines())
    # An absolute symbol only names a version.
    return {name.partition("@")[0] for _, kind, name in table if kind != "A"}


def privatize_dependencies(libraries: list[Path], scratch: Path) -> None:
    """Renames every symbol of the libraries that Gloo needs.

    A new file name is not enough. Where MPI or NCCL has made the system's libibverbs global, our
    libnl would register itself with the system's, and the process would crash as it exits.
    """
    dependencies = [library for library in libraries if not library.name.startswith("libgloo")]
    symbols = sorted(set().union(*map(exported_symbols, dependencies)))
    renames = scratch / "renames"
    renames.write_text("".join(f"{name} {PRIVATE_PREFIX}{name}\n" for name in symbols))
    for library in libraries:
        run("patchelf", "--rename-dynamic-symbols", renames, library)


def package_of(library: Path) -> str:
    """The Debian package that a bundled library was copied from."""
    # auditwheel has put the start of the original's digest into the name.
    stem, _, rest = library.name.partition(".")
    name, _, digest = stem.rpartition("-")
    with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError):
        for line in run("dpkg-query", "--search", f"*/{name}.{rest}").splitlines():
            package, _, path = line.partition(": ")
            if hashlib.sha256(Path(path).read_bytes()).hexdigest().startswith(digest):
                return package
    sys.exit(
        f"{name}.{rest} is from no Debian package, so its licence is unknown. Build the wheel on "
        "Debian or Ubuntu with `apt install libgloo-dev`, or run `pip wheel .` for this system."
    )


def add_notice(package: str, notices: Path) -> None:
    fields = "--showformat=${Package} ${source:Package} ${source:Version}"
    name, source, version = run("dpkg-query", "--show", fields, package).split()
    folder = notices / name
    folder.mkdir(parents=True, exist_ok=True)
    notice = Path("/usr/share/doc", name, "copyright").read_text()
    (folder / "copyright").write_text(notice)
    # It gives the well-known licences only by reference.
    for licence in Path("/usr/share/common-licenses").iterdir():
        if re.search(rf"{re.escape(str(licence))}(?![-.]?\d)", notice):
            shutil.copyfile(licence, folder / licence.name)
    system = platform.freedesktop_os_release()["PRETTY_NAME"]
    (folder / "SOURCE").write_text(
        f"From {system}, where `apt source {source}={version}` gives the source code.\n"
        "horovod-ng's tools/repair_wheel.py has changed the library's file name, its search path,\n"
        "and the names of the symbols that it shares with the other bundled libraries.\n"
    )


def repair(wheel: Path, destination: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        run(
            "auditwheel",
            "repair",
            "--exclude",
            FRAMEWORK,
            "--wheel-dir",
            scratch / "repaired",
            wheel,
        )
        (repaired,) = (scratch / "repaired").iterdir()
        run("wheel", "unpack", "--dest", scratch / "unpacked", repaired)
        (tree,) = (scratch / "unpacked").iterdir()
        (dist_info,) = tree.glob("*.dist-info")
        libraries = sorted(tree.glob("*.libs/*"))
        privatize_dependencies(libraries, scratch)
        for library in libraries:
            add_notice(package_of(library), dist_info / "licenses" / "bundled")
        destination.mkdir(parents=True, exist_ok=True)
        print(run("wheel", "pack", "--dest-dir", destination, tree), end="")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    repair(Path(sys.argv[1]), Path(sys.argv[2]))
