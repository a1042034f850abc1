"""Detokenises one sequence as its tokens arrive, and applies stop strings and the output parser.

Bytes of an unfinished character, and text that may begin a stop string, are held back. So the text is the
same however the tokens are batched. A token's log probabilities are released with the start of its text.
Stop strings apply to a chat reply's answer, and not to its reasoning or its calls.
"""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.output.parser import OutputParser, ParsedDelta
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.types.request import FinishReason, Logprobs


class ScoredToken(NamedTuple):
    """A token's bytes and log probability, with the likeliest alternatives."""

    piece: bytes
    offset: int
    """Where its text begins in the output, in characters."""
    logprob: float
    top: Sequence[tuple[bytes, float]]
    predicted: bool = True
    """False for a prompt's first token, which has no log probability."""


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


class OutputProcessor:
    """Turns one sequence's tokens into the text, reasoning and tool calls for the client."""

    def __init__(
        self,
        tokenizer: ModelTokenizer,
        stops: Iterable[str],
        output_format: OutputFormat | None,
        *,
        scores_end: bool = False,
    ) -> None:
        """`output_format` is None for a plain completion, which is not parsed and keeps a leading space.

        With `scores_end`, end tokens and stop strings get their log probabilities too. Clients that score a
        prompt ask for one new token and drop the last entry, which must not be the prompt's.
        """
        self.tokens = 0
        """Tokens consumed, up to and including the one that ended the output."""
        self.reasoning_tokens = 0
        self.finish: FinishReason | None = None
        self.parsed: ParsedDelta | None = None
        """The reasoning and tool calls that the last `feed` produced."""
        self.scored: deque[ScoredToken] = deque()
        self._tokenizer = tokenizer
        self._scores_end = scores_end
        self._unfinished_character = b""
        self._stops = StopChecker(stops)
        starts_text = output_format is not None and not output_format.continues
        self._strip_space = tokenizer.marks_start and starts_text
        self._parser = OutputParser(output_format) if output_format else None
        self._markers = tokenizer.marker_tokens(output_format.markers) if output_format else frozenset()
        self._decoded_characters = 0
        self._sent_characters = 0
        self._fast_path = False
        """Nothing is held back or parsed, so a token of whole characters can be sent unchanged."""

    @property
    def stop_string(self) -> str | None:
        return self._stops.found or None

    def feed(self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> str:
        """Returns the text that can be sent now."""
        if self._fast_path and len(tokens) == 1 and not finish and not logprobs:
            text = self._tokenizer.texts.get(tokens[0])
            if text is not None:
                self.tokens += 1
                return text
        text = ""
        for index, token in enumerate(tokens):
            self.tokens += 1
            is_end = finish == "stop" and index == len(tokens) - 1
            if logprobs and (self._scores_end or not is_end):
                self._score(token, logprobs[index])
            if is_end:
                break
            if token not in self._tokenizer.special or (token in self._markers and self._parses):
                text += self._decode(self._piece(token))
                self.reasoning_tokens += bool(self._parser and self._parser.in_reasoning)
                if self._stops.found:
                    break
        if finish and not self._stops.found:
            text += self._decode(b"", last=True) + self._stops.flush()
        self.finish = "stop" if self._stops.found else finish
        if parser := self._parser:
            self.parsed = parser.take_delta()
            if self.finish == "stop" and parser.calls_started and not self._stops.found:
                # vLLM ends a sequence whose grammar has failed as if it were complete.
                self.finish = "tool_calls" if parser.calls and not parser.in_call else "length"
        self._sent_characters += len(text)
        held = self._stops.any or self._unfinished_character or self._strip_space
        self._fast_path = not (held or logprobs or self._parses or self.parsed)
        return text

    def take_scored(self) -> Sequence[ScoredToken]:
        """The log probabilities for the text that `feed` has returned since the last call."""
        complete = self.finish and (self._scores_end or not self._stops.found)
        sent, taken = self._sent_characters + (self._parser.non_answer_characters if self._parser else 0), []
        while self.scored and (complete or self.scored[0].offset < sent):
            taken.append(self.scored.popleft())
        return taken

    @property
    def _parses(self) -> bool:
        return self._parser is not None and not self._parser.passthrough

    def _piece(self, token: int) -> bytes:
        piece = self._tokenizer.piece(token)
        if self._strip_space and piece:
            self._strip_space = False
            return piece.removeprefix(b" ")
        return piece

    def _decode(self, piece: bytes, last: bool = False) -> str:
        data = self._unfinished_character + piece
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished_character = data[used:]
        self._decoded_characters += len(text)
        if not (parser := self._parser) or parser.passthrough:
            return self._stops.feed(text)
        text = self._stops.feed(parser.feed(text, last))
        return text + self._stops.flush() if parser.calls_started else text

    def _score(self, token: int, logprobs: Logprobs) -> None:
        piece = self._tokenizer.piece
        top = [(piece(other), logprob) for other, logprob in logprobs.top]
        self.scored.append(ScoredToken(piece(token), self._decoded_characters, logprobs.logprob, top))


class PromptOnlyProcessor(OutputProcessor):
    """Ends at the first token and sends no text, for a request that only wants its prompt computed."""

    def feed(self, tokens: Sequence[int], logprobs: Sequence[Logprobs], finish: FinishReason | None) -> str:
        self.finish = "length"
        return ""
