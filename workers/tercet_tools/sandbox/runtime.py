"""The files that confined code may read: Python, its packages, and the system's programs and libraries.

The list avoids `sys.path`, on which an editable install puts a whole checkout, and `sys.prefix`, since a
virtual environment's folder may hold anything.
"""

import site
import sys
import sysconfig
from pathlib import Path

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"),
    *("/usr/share/zoneinfo", "/etc/mime.types", "/dev/zero", "/dev/random", "/dev/urandom"),
    f"/etc/python3.{sys.version_info.minor}",  # Debian's sitecustomize
)


def readable() -> list[Path]:
    """The paths that exist, with links resolved."""
    python: tuple[str | Path, ...] = (
        sys.executable,
        Path(sys.prefix, "pyvenv.cfg"),
        Path(sys.base_prefix, "lib"),
        Path(sys.base_exec_prefix, sys.platlibdir),
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
    )
    paths = {Path(path).resolve() for path in (*python, *_SYSTEM) if Path(path).exists()}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
