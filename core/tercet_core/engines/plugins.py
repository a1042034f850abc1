"""Copies the package that a third-party server loads to a folder that holds nothing else.

Tercet's own `site-packages` cannot go on the server's path, where it would hide the server's dependencies.
"""

import shutil
from importlib.resources import as_file, files
from pathlib import Path


def copy_plugins(package: str, folder: Path) -> None:
    with as_file(files(package)) as source:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, folder / package, ignore=ignore, dirs_exist_ok=True)
