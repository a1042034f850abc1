"""How a check of a worker fails or is skipped."""


class ViolationError(Exception):
    """The worker broke a rule. The message says how."""


class NotTestedError(Exception):
    """The rule cannot be tested on this worker. The message says why."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ViolationError(message)
