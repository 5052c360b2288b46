"""Installs conda-forge packages into a folder: conda.py FOLDER SPEC..."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def main(prefix: Path, specs: list[str]) -> None:
    cache = prefix.with_name("cache")
    records = await solve(
        ["conda-forge"],
        specs,
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
    # rattler's threads can abort the interpreter while it shuts down.
    os._exit(0)
