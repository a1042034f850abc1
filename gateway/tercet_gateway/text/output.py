"""One sequence's tokens as text, a few at a time.

Bytes of an unfinished character, and text that may begin a stop string, are held back. So the pieces join to
the same text however the tokens arrive. A token's log probabilities come out with the start of its text.
"""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_gateway.request import Finish, Logprobs
from tercet_gateway.text.stops import StopFinder
from tercet_gateway.text.vocabulary import Vocabulary


class ScoredToken(NamedTuple):
    piece: bytes
    offset: int
    """Where its text begins in the output, in characters."""
    logprob: float
    top: Sequence[tuple[bytes, float]]


class Output:
    def __init__(self, vocabulary: Vocabulary, stops: Iterable[str], *, continues_text: bool) -> None:
        """A completion continues its prompt's text, and keeps a leading space that a chat reply would not."""
        self.tokens = 0
        """Those taken, up to and including the one that ended the output."""
        self.finish: Finish | None = None
        self.scored: deque[ScoredToken] = deque()
        """Those that wait for `take_scored`."""
        self._vocabulary = vocabulary
        self._unfinished_character = b""
        self._stops = StopFinder(stops)
        self._strip_space = vocabulary.marks_start and not continues_text
        self._decoded = 0
        self._released = 0
        self._plain = False
        """Whether a token of whole characters would come out as it is."""

    def feed(self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: Finish | None) -> str:
        """The text that can be sent now."""
        if self._plain and len(tokens) == 1 and not finish and not logprobs:
            text = self._vocabulary.texts.get(tokens[0])
            if text is not None:
                self.tokens += 1
                return text
        text = ""
        for index, token in enumerate(tokens):
            self.tokens += 1
            if finish == "stop" and index == len(tokens) - 1:
                break
            if logprobs:
                self._score(token, logprobs[index])
            if token not in self._vocabulary.special:
                text += self._take(self._piece(token))
                if self._stops.found:
                    break
        if finish and not self._stops.found:
            text += self._take(b"", last=True) + self._stops.held
        self.finish = "stop" if self._stops.found else finish
        self._released += len(text)
        self._plain = not (self._stops.any or self._unfinished_character or self._strip_space or logprobs)
        return text

    def take_scored(self) -> Sequence[ScoredToken]:
        """Those of the text that `feed` has returned since the last call."""
        complete = self.finish and not self._stops.found
        taken = []
        while self.scored and (complete or self.scored[0].offset < self._released):
            taken.append(self.scored.popleft())
        return taken

    def _piece(self, token: int) -> bytes:
        piece = self._vocabulary.piece(token)
        if self._strip_space and piece:
            self._strip_space = False
            return piece.removeprefix(b" ")
        return piece

    def _take(self, piece: bytes, last: bool = False) -> str:
        data = self._unfinished_character + piece
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished_character = data[used:]
        self._decoded += len(text)
        return self._stops.feed(text)

    def _score(self, token: int, logprobs: Logprobs) -> None:
        piece = self._vocabulary.piece
        top = [(piece(other), logprob) for other, logprob in logprobs.top]
        self.scored.append(ScoredToken(piece(token), self._decoded, logprobs.logprob, top))
