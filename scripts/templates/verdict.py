"""Runs every check on one chat template."""

import tempfile
from pathlib import Path
from typing import get_args

from templates.checks import TOOLS, TemplateCheck
from templates.model_files import Markers
from templates.reference import Reference
from tercet_gateway.types.errors import RequestError


async def check(source: str) -> tuple[str, str, list[str]]:
    """The verdict, a line about the template, and its faults."""
    reference = Reference(source, [it.for_template() for it in TOOLS])
    faults, replies = list[str](), 0
    for markers in get_args(Markers):
        with tempfile.TemporaryDirectory() as folder:
            it = TemplateCheck(reference, Path(folder), markers)
            calls, reasoning, problem = it.text.format.summary
            try:
                await it.prepare()
            except RequestError as error:
                can_chat = reference.render(reference.messages(None), ())
                return "FAILED" if can_chat else "no chat", f"{error.status}: {error}", []
            if problem:
                return "refused", problem, []
            try:
                faults += [f"{markers} markers, {fault}" for fault in await it.faults()]
            except RequestError as error:
                faults.append(f"{markers} markers: {error}")
            replies += len(it.checked)
    note = "" if reference.in_transformers else "; compared with plain Jinja, since transformers fails on it"
    verdict = "passed" if replies and not faults else "FAILED"
    return verdict, f"calls {calls}, reasoning {reasoning}, {replies} replies{note}", faults
