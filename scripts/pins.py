"""Turns pyproject.toml's ranges into exact versions, as constraints for pip.

constraints.txt holds those of the image, `make` and CI, for every supported Python and platform.
It needs only uv, so it works when the pins no longer install.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PINS = ROOT / "constraints.txt"
HEADER = (
    "# Written by `make pins` from pyproject.toml. `make pins ARGS=--upgrade` takes the newest versions.\n"
)
# Resolving PyTorch itself would pin CUDA libraries, which its CPU builds lack and its others pin themselves.
NEEDED_BY_TORCH = ["filelock", "fsspec", "jinja2", "networkx", "setuptools", "sympy", "typing-extensions"]
# These bring PyTorch, so they are not resolved either, and pyproject.toml has their exact versions.
WITH_TORCH = ("accelerate", "peft", "torch")
RESOLVE = "pip compile - --universal --fork-strategy fewest --no-header --no-annotate --quiet"


def write_pins(requirements: list[str], python: str, uv_options: list[str]) -> None:
    """Versions that are already pinned stay, unless a range or an option says otherwise."""
    torch = [each for each in requirements if each.partition("==")[0] in WITH_TORCH]
    others = [each for each in requirements if each not in torch] + NEEDED_BY_TORCH
    command = [sys.executable, "-m", "uv", *RESOLVE.split(), "--python-version", python, "-o", str(PINS)]
    if status := subprocess.run([*command, *uv_options], input="\n".join(others), text=True).returncode:
        sys.exit(status)
    pins = sorted([*PINS.read_text().splitlines(), *torch], key=lambda pin: pin.partition("==")[0])
    PINS.write_text(HEADER + "".join(f"{pin}\n" for pin in pins))


def lowest(requirement: str) -> str:
    if not (bounded := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
        sys.exit(
            f"error: the dependency {requirement!r} must begin with its lowest version, as NAME>=VERSION"
        )
    return "==".join(bounded.groups())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `uv pip compile`.")
    parser.add_argument("--lowest", action="store_true", help="only print each dependency's lowest version")
    arguments, uv_options = parser.parse_known_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if arguments.lowest:
        print(*map(lowest, project["dependencies"]), sep="\n")
    else:
        requirements = project["dependencies"] + project["optional-dependencies"]["dev"]
        write_pins(requirements, project["requires-python"].removeprefix(">="), uv_options)


if __name__ == "__main__":
    main()
