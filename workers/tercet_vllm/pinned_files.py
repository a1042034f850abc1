"""Refuses to start a server on files that have changed since its pod checked their revision.

An init container makes that check, and does not run again when only the server's container restarts.
"""

import json
from collections.abc import Sequence
from pathlib import Path

STAMPS_FILE = ".tercet-stamps"
"""In the model's folder: each file's size and modification time. Only a model on a claim has it."""


def require_unchanged(command: Sequence[str]) -> None:
    """`command` is `vllm serve FOLDER ...`. Raises OSError."""
    if len(command) < 3 or not (stamps := Path(command[2], STAMPS_FILE)).is_file():
        return
    for name, stamp in json.loads(stamps.read_text()).items():
        file = stamps.parent / name
        if not file.exists() or [(stat := file.stat()).st_size, stat.st_mtime_ns] != stamp:
            raise OSError(
                f"the model's file {name} has changed since this pod started; "
                "set a new revision to serve the new files, or restore them and delete the pod"
            )
