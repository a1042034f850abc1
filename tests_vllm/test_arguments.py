"""Tercet's lists of arguments, against vLLM's own parser."""

import json
import subprocess
from pathlib import Path

from tercet_core.engines.vllm.arguments import check_arguments, option_names
from tercet_core.engines.vllm.ignored import IGNORED, ignored_option
from tercet_core.errors import FieldError

LIST_OPTIONS = """
import json
from vllm.entrypoints.launchers.cli_args import create_parser_for_docs
groups = create_parser_for_docs()._action_groups
actions = [(group.title, action) for group in groups for action in group._group_actions]
print(json.dumps({name: title for title, action in actions for name in action.option_strings}))
"""
WITH_EFFECT = ("log", "supervisor", "--h11-", "--middleware", "fastapi-docs")
"""What is left of the front end's arguments."""


def is_refused(argument):
    try:
        check_arguments((), [f"{argument}=1"])
    except FieldError as error:
        return "cannot be given" in str(error)
    return any(ignored_option(name) for _, name in option_names([argument]))


def test_every_spelling_of_an_option_is_treated_as_the_option_is(pytestconfig):
    python = Path(pytestconfig.getoption("--vllm")).resolve().with_name("python")
    output = subprocess.run([python, "-c", LIST_OPTIONS], capture_output=True, check=True).stdout
    groups = json.loads(output.splitlines()[-1])
    assert IGNORED.keys() <= groups.keys()
    for option, group in groups.items():
        refused = is_refused(option)
        assert refused or group != "Frontend" or any(part in option for part in WITH_EFFECT), option
        for prefix in (option[:length] for length in range(3, len(option)) if option.startswith("--")):
            if sum(other.startswith(prefix) for other in groups) == 1:
                assert is_refused(prefix) == is_refused(f"--{prefix[2:].replace('-', '_')}") == refused, (
                    prefix
                )
