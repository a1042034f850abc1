"""Bindings for Landlock, seccomp and ptrace, and the lists of allowed system calls."""
