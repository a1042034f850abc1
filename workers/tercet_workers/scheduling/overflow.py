"""How a sequence that is longer than the hot tier uses the few hot pages that it gets.

Its full pages live in the tiers below. New positions go into a ring of whole pages. The rest of its pages are
a window, which before each layer is filled with that one layer of every full page: so a hot page stands in
for as many pages as the model has layers.
"""

from typing import NamedTuple

from tercet_proto.keys import PAGE_TOKENS
from tercet_workers.scheduling.sequence import Sequence

_LONGEST_RING = 8


class OverflowLayout(NamedTuple):
    pages: int
    """The hot tier's."""
    layers: int

    @property
    def ring(self) -> int:
        return max(1, min(_LONGEST_RING, self.pages // 4))

    @property
    def max_tokens(self) -> int:
        return (self.pages - self.ring) * self.layers * PAGE_TOKENS

    def pages_for(self, sequence: Sequence) -> int:
        longest = sequence.prompt_length + sequence.max_tokens
        return self.ring + -(-longest // (PAGE_TOKENS * self.layers))

    def room(self, sequence: Sequence) -> int:
        """How many positions one step can add."""
        return self.ring * PAGE_TOKENS - sequence.computed % PAGE_TOKENS

    def table(self, sequence: Sequence) -> list[int]:
        """The page table for its next step."""
        full, ring, window = sequence.computed // PAGE_TOKENS, self.ring, sequence.pages[self.ring :]
        return [
            *(window[number // self.layers] for number in range(full)),
            *(sequence.pages[number % ring] for number in range(full, full + ring)),
        ]
