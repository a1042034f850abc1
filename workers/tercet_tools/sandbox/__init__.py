"""Runs untrusted programs confined, with no need for root, namespaces or cgroups.

    python/     one call of the built-in `python` tool
    command/    an MCP server that is started as a command
    linux/      the kernel's mechanisms that both use: Landlock, seccomp and ptrace

The sandbox's own processes import this package in an isolated interpreter, so it uses only the standard
library. Filters are compiled by libseccomp, which container runtimes also use. It and Landlock's three system
calls are reached with `ctypes`, because their Python bindings are too young, incomplete or unmaintained to be
a security boundary.
"""
