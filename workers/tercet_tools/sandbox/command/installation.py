"""The files that an MCP command needs in order to run: the system's, its program's and its script's.

Installed libraries are readable whole. In a `bin` folder only programs are readable, and in a project's
folder only code, since `.env` files, keys and scripts that export secrets lie there too.
"""

import errno
import json
import os
import shutil
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tercet_tools.sandbox import runtime

_SYSTEM = {
    "/usr": "sbin libexec include share local/bin local/lib local/lib64 local/libexec "
    "local/include local/share",
    "/etc": "resolv.conf hosts host.conf gai.conf nsswitch.conf services protocols passwd group localtime "
    "timezone os-release gitconfig fonts java-* crypto-policies ca-certificates ssl/certs ssl/cert.pem "
    "ssl/openssl.cnf pki/tls/certs pki/tls/openssl.cnf pki/ca-trust",
    "/proc": "cpuinfo meminfo stat loadavg uptime version filesystems sys/vm sys/kernel/osrelease",
    "/run": "systemd/resolve",
    "/sys": "devices/system/cpu fs/cgroup/cpu.max fs/cgroup/memory.max kernel/mm/transparent_hugepage",
}
_INSTALLED = {
    "bin": "lib lib64 libexec pyvenv.cfg ssl/cert.pem ssl/openssl.cnf",
    "shims": "shims bin libexec version versions installs plugins pyenv.d",
}
"""The siblings of a folder of programs that belong to it. Version managers such as pyenv have `shims`."""
_SCRIPTS = {".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".sh", ".jar"}
_CODE = (_SCRIPTS - {".sh"}) | {".so", ".node", ".wasm"}
"""What a script may load from its project. Shell scripts are left out, since they often export secrets."""
_PROJECT_FILES = ("node_modules", "package.json", "tsconfig.json")
_AUTHORITY_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")
_MAX_ENTRIES = 4000
"""How many entries of a project are looked at, the shallowest first. Those in packages do not count."""


def locate(arguments: Sequence[str], env: dict[str, str]) -> list[str]:
    """Makes the command's program and script absolute, since it runs in another folder.

    It also makes `PYTHONPATH` in `env` absolute, and adds the current folder if `-m` names a module there.
    """
    program, *rest = arguments
    if (found := shutil.which(program, path=env.get("PATH", os.defpath))) is None:
        number = errno.EACCES if Path(program).is_file() and os.sep in program else errno.ENOENT
        raise OSError(number, os.strerror(number), program)
    if folders := env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(str(Path(it).absolute()) for it in folders.split(os.pathsep))
    if (script := _script(rest)) is not None:
        rest[script] = str(Path(rest[script]).absolute())
    elif "-m" in rest[:-1]:
        module = rest[rest.index("-m") + 1].partition(".")[0]
        if module.isidentifier() and (Path(module).is_dir() or Path(f"{module}.py").is_file()):
            env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path.cwd()), env.get("PYTHONPATH"))))
    return [str(Path(found).absolute()), *rest]


def _script(arguments: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(arguments) if _is_script(Path(name))), None)


def _is_script(path: Path) -> bool:
    with suppress(OSError):  # An argument may be too long for a path.
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix in _SCRIPTS or file.read(2) == b"#!"
    return False


def _installed_by_pip(folder: Path) -> set[Path]:
    """What `pip install --target` has put in a folder."""
    records = (it.files or () for it in distributions(path=[str(folder)]) if it.read_text("RECORD"))
    return {folder / file.parts[0] for files in records for file in files}


class ProgramFiles:
    """Finds what one command may read, without following anything that the command could have written."""

    def __init__(
        self, arguments: Sequence[str], env: Mapping[str, str], writable: Sequence[Path], scratch: Path
    ) -> None:
        """`arguments` come from `locate`. No folder that holds `scratch` or the home folder is a project."""
        self.readable = set(runtime.readable())
        self.listable: set[Path] = set()
        """Folders whose names may be listed, as Python does to find a module."""
        self._writable = writable
        self._scratch = scratch
        self._seen: set[Path] = set()
        self._path = env.get("PATH", os.defpath)
        for top, names in _SYSTEM.items():
            self._add_within(Path(top), names)
        for name in _AUTHORITY_VARIABLES:
            self._add(Path(env.get(name, "")))
        for folder in map(Path, self._path.split(os.pathsep)):
            self._add_installation(folder)
        self._add_program(Path(arguments[0]))
        if (script := _script(arguments[1:])) is not None:
            self._add_script(Path(arguments[1 + script]))
        for folder in map(Path, env.get("PYTHONPATH", "").split(os.pathsep)):
            self._add_code(folder)

    def _is_usable(self, path: Path) -> bool:
        if not (path.is_absolute() and os.access(path, os.F_OK)):
            return False
        steps = [step.resolve() for step in (path, *path.parents)]
        return not any(step.is_relative_to(place) for step in steps for place in self._writable)

    def _add(self, path: Path) -> bool:
        if usable := self._is_usable(path):
            self.readable.add(path.resolve())
        return usable

    def _add_within(self, folder: Path, patterns: str) -> None:
        for pattern in patterns.split():
            with suppress(OSError):
                for path in folder.glob(pattern):
                    self._add(path)

    def _add_installation(self, programs: Path) -> None:
        if programs.name in _INSTALLED and programs not in self._seen and self._is_usable(programs):
            self._seen.add(programs)
            self._add_within(programs.parent, _INSTALLED[programs.name])
            if programs.resolve() not in self.readable:
                self._add_executables(programs)

    def _add_executables(self, folder: Path) -> None:
        self.listable.add(folder := folder.resolve())
        with suppress(OSError):
            files = (path for path in folder.iterdir() if not path.is_symlink() and path.is_file())
            self.readable.update(path for path in files if os.access(path, os.X_OK))

    def _add_program(self, program: Path) -> None:
        """With what its links lead to, its interpreter, and the editable packages of its environment."""
        if program in self._seen or not self._add(program):
            return
        self._seen.add(program)
        self._add_installation(program.parent)
        if (program.parent.parent / "pyvenv.cfg").exists():
            self._add_editable_packages(program.parent.parent)
        if program.is_symlink():
            self._add_program(Path(os.path.normpath(program.parent.resolve() / program.readlink())))
            return
        with suppress(OSError), program.open("rb") as file:
            if (line := file.readline(1024)).startswith(b"#!"):
                self._add_script(program)
                for word in os.fsdecode(line[2:]).split():
                    if interpreter := shutil.which(word, path=self._path):
                        self._add_program(Path(interpreter))

    def _add_script(self, script: Path) -> None:
        if not self._add(script):
            return
        script = script.resolve()
        for folder in script.parents:  # Node looks in all of them.
            for name in _PROJECT_FILES:
                self._add(folder / name)
        if not any(folder in self.readable for folder in script.parents):
            self._add_code(script.parent)

    def _add_editable_packages(self, venv: Path) -> None:
        for packages in venv.glob("lib/*/site-packages"):
            for record in packages.glob("*.dist-info/direct_url.json"):
                with suppress(OSError, ValueError, LookupError):
                    origin = json.loads(record.read_bytes())
                    if origin["dir_info"]["editable"]:
                        self._add_code(Path(unquote(urlsplit(origin["url"]).path)))

    def _add_code(self, top: Path) -> None:
        """Source files and installed packages. No link is followed, and nothing hidden is added."""
        if not self._is_usable(top) or (top := top.resolve()) in self.listable or not top.is_dir():
            return
        home = Path(os.environ.get("HOME", "/")).resolve()
        if self._scratch.is_relative_to(top) or home.is_relative_to(top):
            return
        self.listable.add(top)
        installed = _installed_by_pip(top)
        folders, left = deque([top]), _MAX_ENTRIES
        while folders:
            with suppress(OSError):
                folder = folders.popleft()
                in_package = (folder / "__init__.py").exists()
                for path in folder.iterdir() if in_package or left > 0 else ():
                    left -= not in_package
                    if path.name.startswith(".") or path.is_symlink() or path in self._writable:
                        continue
                    if path.suffix in _CODE or path.name == "node_modules" or path in installed:
                        self.readable.add(path)
                    elif path.is_dir():
                        folders.append(path)
