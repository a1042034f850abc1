"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopChecker:
    """Cuts the text at the first stop string to be completed, however the text is split into pieces."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stop for stop in stops if stop)
        self._initials = {stop[0] for stop in self._stops}
        self.any = bool(self._stops)
        self.held = ""
        """Text that may yet turn out to begin a stop string."""
        self.found = ""
        """The stop string that has ended the text."""

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        if self._initials.isdisjoint(text):
            return text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found, self.held = text[start:end], ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._may_begin(text, start)), len(text))
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Releases the held text, once no more can come."""
        held, self.held = self.held, ""
        return held

    def _may_begin(self, text: str, start: int) -> bool:
        return text[start] in self._initials and any(stop.startswith(text[start:]) for stop in self._stops)
