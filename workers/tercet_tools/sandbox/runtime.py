"""The files that code may read: Python, its packages, and the system's programs and libraries.

The list does not come from `sys.path` or a whole prefix. An editable install puts a checkout on the one, and
a virtual environment may be, or hold, anything.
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
    """Those that exist, with links resolved."""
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
