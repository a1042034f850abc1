"""Holds a prompt's log probabilities in arrays, which take a tenth of the memory that objects would."""

from array import array
from collections.abc import Iterable

from tercet_gateway.types.request import Logprobs


class PromptLogprobs:
    """The log probabilities of a prompt's tokens from the second on. Item 0 is the second token's."""

    def __init__(self) -> None:
        self._logprobs = array("d")
        self._top_starts = array("I", [0])
        self._top_tokens = array("I")
        self._top_logprobs = array("d")

    def __len__(self) -> int:
        return len(self._logprobs)

    def __getitem__(self, index: int) -> Logprobs:
        top = slice(self._top_starts[index], self._top_starts[index + 1])
        likeliest = zip(self._top_tokens[top], self._top_logprobs[top], strict=True)
        return Logprobs(self._logprobs[index], list(likeliest))

    def extend(self, entries: Iterable[Logprobs]) -> None:
        for logprob, top in entries:
            self._logprobs.append(logprob)
            self._top_tokens.extend(token for token, _ in top)
            self._top_logprobs.extend(other for _, other in top)
            self._top_starts.append(len(self._top_tokens))
