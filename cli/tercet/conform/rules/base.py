"""What a rule is. It passes by returning, perhaps with a measurement to show."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from tercet.conform.worker import WorkerUnderTest

Check = Callable[[WorkerUnderTest], Awaitable[str | None]]


@dataclass(frozen=True, slots=True)
class ConformanceRule:
    name: str
    statement: str
    check: Check
    depends_on: tuple[str, ...]
    """If one of these fails, this rule would only repeat that, and is skipped."""


class RuleList(list[ConformanceRule]):
    def add(self, *depends_on: str) -> Callable[[Check], Check]:
        """A decorator. The function's name and docstring are the rule's name and statement."""

        def register(check: Check) -> Check:
            self.append(
                ConformanceRule(check.__name__.replace("_", "-"), check.__doc__ or "", check, depends_on)
            )
            return check

        return register
