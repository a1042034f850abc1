"""Scores a prompt with no help from the back end: each position samples under a mask of the next token alone.

A sample's log probability is the model's own, before any mask, so it is that of the prompt's token.
"""

from dataclasses import dataclass

from tercet_workers.backends.base import Sampling


@dataclass(slots=True)
class PromptScoring:
    """The progress of a prompt whose log probabilities are wanted. It outlasts preemption."""

    sampling: Sampling
    """Greedy and without penalties, since only `top_logprobs` matters."""
    vocabulary_size: int
    position: int = 0
    """The first position that has not scored the token after it. No cache may stand in for it."""

    def mask(self, token: int) -> bytes:
        mask = bytearray(-(-self.vocabulary_size // 8))
        mask[token // 8] = 1 << token % 8
        return bytes(mask)
