"""Tells what conda installed, since pip is then the wrong remedy."""

import os
from pathlib import Path


def conda_prefix(path: Path) -> Path | None:
    """The environment that `path` is, or is in."""
    for folder in (path, *path.parents):
        if os.path.exists(folder / "pyvenv.cfg"):
            return None
        if os.path.isdir(folder / "conda-meta"):
            return folder
    return None


def conda_version(path: Path, package: str) -> str:
    """The version of a package in the environment of `path`; empty if conda did not install it."""
    if prefix := conda_prefix(path):
        for record in (prefix / "conda-meta").glob(f"{package}-*-*.json"):
            name, version, _ = record.stem.rsplit("-", 2)
            if name == package:
                return version
    return ""
