"""The reasons in a pool's status, from their docstrings. A second paragraph there says what to do."""

import ast
import inspect
from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise

from manual.markdown import code, table
from tercet_core.resources.scaling import ScalingReason
from tercet_operator.status.ready import ReadyCondition, Reason


def tables() -> dict[str, str]:
    meaning, advice = ("Reason", "Meaning"), ("Reason", "Cause", "What to do")
    ready = {code(reason) for reason in Reason if ReadyCondition(reason, "").ready}
    reasons = list(_documented(Reason))
    return {
        "ready": table(meaning, (row[:2] for row in reasons if row[0] in ready)),
        "not ready": table(advice, (row for row in reasons if row[0] not in ready)),
        "autoscaling": table(advice, _documented(ScalingReason)),
    }


def _documented(reasons: type[StrEnum]) -> Iterator[tuple[str, str, str]]:
    (definition,) = ast.parse(inspect.getsource(reasons)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.Assign(targets=[ast.Name(id=name)]), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = text
    for reason in reasons:
        cause, _, advice = docstrings[reason.name].partition("\n\n")
        yield code(reason.value), cause, advice
