"""Seeded prompts of a given length, with no tokenizer: as token ids, or as words where ids are refused."""

import random
from collections.abc import Sequence

# In the vocabularies of real models these ids are ordinary text: past bytes and control tokens, and in range.
TOKEN_IDS = range(1000, 10_000)

# With a space before it, each is one token to the common tokenizers.
_WORDS = """
    time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work government number night point home
    water room mother area money story fact month lot right study book eye job word business issue side kind
    head house service friend father power hour game line end member law car city community name team minute
    idea body information back parent face level office door health person art war history party result change
    morning reason research girl moment air teacher force education good new first last long great little own
    other old big high different small large next early young important few public bad same able make take
"""
WORDS = tuple(_WORDS.split())


def random_tokens(seed: object, count: int, ids: range = TOKEN_IDS) -> list[int]:
    """A longer prompt from the same seed starts with the shorter one. A seed is identified by its repr."""
    return random.Random(repr(seed)).choices(ids, k=count)


def tokens_to_words(tokens: Sequence[int], tokens_per_word: float = 1.0) -> str:
    """Text of about as many tokens. Prompts that share a prefix still share it, in the same proportion."""
    words = max(1, int(len(tokens) / tokens_per_word))
    return "".join(" " + WORDS[tokens[int(i * tokens_per_word)] % len(WORDS)] for i in range(words))
