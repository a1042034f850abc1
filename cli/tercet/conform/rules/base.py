"""How to write a rule: an async function of the worker, decorated with `RuleList.add`.

It passes by returning, optionally with a measurement to print, and fails by raising `ViolationError`.
"""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tercet.conform.worker import WorkerUnderTest

Check = Callable[[WorkerUnderTest], Awaitable[str | None]]


class ConformanceRule(NamedTuple):
    """One named requirement of the protocol, and the function that checks it."""

    name: str
    statement: str
    check: Check
    needs: tuple[str, ...]
    """This rule is skipped if one of these has failed, since it would only repeat that failure."""


class RuleList(list[ConformanceRule]):
    """Rules in the order in which they run."""

    def add(self, *needs: str) -> Callable[[Check], Check]:
        """A decorator. The function's name and docstring are the rule's name and statement."""

        def register(check: Check) -> Check:
            self.append(ConformanceRule(check.__name__.replace("_", "-"), check.__doc__ or "", check, needs))
            return check

        return register
