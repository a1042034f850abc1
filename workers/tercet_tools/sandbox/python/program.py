"""Runs the code as `__main__` in the forked interpreter, much as `python -c` would. It enforces nothing."""

import ast
import atexit
import linecache
import os
import sys
import threading
import traceback
from contextlib import suppress
from types import CodeType, ModuleType
from typing import NoReturn

_FILE = "<code>"


def warm_up() -> None:
    """Does once, before any fork, the setup that each call would otherwise repeat."""
    _compile("pass\n0")
    if sys.version_info >= (3, 14):
        import multiprocessing

        # The default, a fork server, needs a socket that the code may not make. After `set_start_method`,
        # the code's own call of it would fail.
        default = multiprocessing.context._default_context
        vars(default)["_default_context"] = multiprocessing.get_context("fork")


def run(code: str) -> NoReturn:
    status = 1
    try:
        _open_streams()
        sys.argv = ["-c"]
        sys.path.insert(0, "")
        sys.dont_write_bytecode = True
        status = _execute(code)
        # The interpreter's shutdown is slow, so run only the parts that can still print.
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
    finally:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(BaseException):
                stream.flush()  # type: ignore[union-attr]
        os._exit(status)


def _open_streams() -> None:
    """Opens them line-buffered, so that a call that is killed keeps what it had printed."""
    for descriptor, (name, mode) in enumerate((("stdin", "r"), ("stdout", "w"), ("stderr", "w"))):
        stream = os.fdopen(descriptor, mode, 1, errors="backslashreplace", closefd=False)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _execute(code: str) -> int:
    main = sys.modules["__main__"] = ModuleType("__main__")
    lines = code.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    linecache.cache[_FILE] = (len(code), None, [line + "\n" for line in lines], _FILE)
    try:
        for part in _compile(code):
            exec(part, vars(main))
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
    else:
        return 0
    return 1


def _compile(code: str) -> list[CodeType]:
    """A last statement that is an expression is compiled as at the prompt, which prints its value."""
    tree = ast.parse(code, _FILE)
    if not tree.body or not isinstance(tree.body[-1], ast.Expr):
        return [compile(tree, _FILE, "exec")]
    last = ast.Interactive([tree.body.pop()])
    return [compile(tree, _FILE, "exec"), compile(last, _FILE, "single")]
