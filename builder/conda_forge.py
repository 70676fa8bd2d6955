"""Fetching packages from conda-forge, for tools that neither the system nor pip has."""

import asyncio
import importlib
import sys
import tempfile
from pathlib import Path

from builder.tools import BuildError, locked, run


def install(folder: Path, packages: list[str], platform: str | None = None) -> Path:
    """Make a folder of these packages and of what they need, unless it is there. The platform is written `win-64`."""
    complete = folder / ".complete"  # packages hold their own paths, so a finished folder cannot be moved into place
    with locked(folder.parent):
        if complete.exists():
            return folder
        print(f"Fetching {', '.join(packages)} from conda-forge into {folder}", flush=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            run([sys.executable, "-m", "pip", "install", "--target", scratch, "py-rattler"])
            sys.path.append(scratch)
            try:
                asyncio.run(_solve_and_install(folder, Path(scratch, "downloads"), packages, platform))
            except Exception as error:  # rattler's have no common base
                raise BuildError(f"conda-forge did not give {', '.join(packages)}: {error}") from None
        complete.touch()
    return folder


async def _solve_and_install(folder: Path, downloads: Path, packages: list[str], platform_name: str | None) -> None:
    rattler = importlib.import_module("rattler")
    platform = rattler.Platform(platform_name) if platform_name else rattler.Platform.current()
    system = rattler.VirtualPackage.detect()
    found = await rattler.solve(["conda-forge"], packages, platforms=[platform, "noarch"], virtual_packages=system)
    await rattler.install(found, folder, downloads, platform=platform, show_progress=False)
