"""Turns a wheel of this machine into a manylinux one: `repair_wheel.py WHEEL FOLDER`.

auditwheel copies Gloo and the libraries that it needs into the wheel. This also keeps those apart
from the system's own copies, adds their licences, and lowers the libstdc++ that the wheel asks for.
It needs requirements/wheel.txt.
"""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

PRIVATE_PREFIX = "horovod_"
FRAMEWORK = "libtensorflow_framework.so.2"  # It comes with whichever TensorFlow is installed.
WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
OLD_WAIT, NEW_WAIT = "GLIBCXX_3.4.11", "GLIBCXX_3.4.30"


def run(*command: str | Path) -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


def with_tag(wheel: Path, platform_tag: str) -> Path:
    """A copy beside it."""
    return wheel.with_name(run("wheel", "tags", "--platform-tag", platform_tag, wheel).strip())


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


def drop_absolute_search_paths(library: Path) -> None:
    """conda's compiler adds its own folder, which means nothing on another machine."""
    paths = run("patchelf", "--print-rpath", library).strip().split(":")
    relative = [path for path in paths if not path.startswith("/")]
    if relative != paths:
        change = ["--set-rpath", ":".join(relative)] if relative else ["--remove-rpath"]
        run("patchelf", *change, library)


def allow_libstdcxx_of_gcc_11(library: Path) -> None:
    """Binds `condition_variable::wait` to its older version, if nothing else needs GCC 12's.

    RHEL 9, Amazon Linux 2023 and many conda environments have the libstdc++ of GCC 11. The two
    versions differ only in whether a thread that waits can be cancelled, and none of ours is.
    """
    needed = run("nm", "-D", "--undefined-only", "--format=just-symbols", library).split()
    if [name for name in needed if name.endswith(f"@{NEW_WAIT}")] != [f"{WAIT}@{NEW_WAIT}"]:
        return
    with library.open("r+b") as file:
        sections = ELFFile(file).iter_sections()
        (section,) = (one for one in sections if isinstance(one, GNUVerNeedSection))
        offsets, start = {}, section["sh_offset"]
        for requirement, versions in section.iter_versions():
            offset = start + requirement["vn_aux"]
            for version in versions:
                offsets[version.name] = offset, version
                offset += version["vna_next"]
            start += requirement["vn_next"]
        # The old version's name is there already, for the same class's other functions.
        (offset, new), (_, old) = offsets[NEW_WAIT], offsets[OLD_WAIT]
        file.seek(offset)
        file.write(struct.pack("=IHHI", old["vna_hash"], 0, new["vna_other"], old["vna_name"]))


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
        "the names of the symbols that it shares with the other bundled libraries, and the\n"
        "version of libstdc++ that it asks for, if any.\n"
    )


def repair(wheel: Path, destination: Path) -> Path:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # It runs twice, since the tag depends on what is changed in the libraries that it copies.
        auditwheel = ["auditwheel", "repair", "--exclude", FRAMEWORK, "--wheel-dir"]
        run(*auditwheel, scratch / "bundled", wheel)
        (bundled,) = (scratch / "bundled").iterdir()
        untagged = with_tag(bundled, wheel.stem.rpartition("-")[2])
        run("wheel", "unpack", "--dest", scratch / "unpacked", untagged)
        (tree,) = (scratch / "unpacked").iterdir()
        (dist_info,) = tree.glob("*.dist-info")
        libraries = sorted(tree.glob("*.libs/*"))
        privatize_dependencies(libraries, scratch)
        for library in libraries:
            add_notice(package_of(library), dist_info / "licenses" / "bundled")
        for library in (*libraries, *tree.glob("horovod/**/*.so")):
            drop_absolute_search_paths(library)
            allow_libstdcxx_of_gcc_11(library)
        run("wheel", "pack", "--dest-dir", scratch, tree)
        run(*auditwheel, scratch / "final", *scratch.glob("*.whl"))
        (final,) = (scratch / "final").iterdir()
        destination.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(final, destination / final.name)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(repair(Path(sys.argv[1]), Path(sys.argv[2])))
