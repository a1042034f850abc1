"""Checks what a schema's grammar allows, with a tokenizer that has a token for each byte."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from tercet_gateway.text.grammar.schemas import compile_schema
from tercet_gateway.text.tools import JsonSchema

_CLOSERS = b'"}]'


@cache
def _bytes():
    return LLTokenizer("byte")


class SchemaGrammar:
    """A schema as the gateway enforces it."""

    def __init__(self, schema, *, strict=False, arguments=False):
        self.text, self.warning, _ = compile_schema(JsonSchema(schema, "it", strict), arguments=arguments)
        self._matcher = LLMatcher(_bytes(), f"start: {self.text}", log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def allows_text(self, text):
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def allows(self, value):
        return self.allows_text(json.dumps(value, ensure_ascii=False))

    def sample(self, rng, longest=400):
        """Random output, or None if it grows too long. Some byte must be allowed at every step."""
        matcher, written = self._matcher.deep_copy(), bytearray()
        while len(written) < longest:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), (bytes(written), matcher.get_error())
            allowed = [byte for byte in range(255) if mask[byte]]
            if matcher.is_accepting() and (not allowed or rng.random() < 0.5):
                return written.decode()
            assert allowed, f"nothing can follow {bytes(written)}"
            favoured = [byte for byte in allowed if byte in _CLOSERS + b",abcx"]
            written.append(rng.choice(favoured if favoured and rng.random() < 0.7 else allowed))
            matcher.consume_token(written[-1])
        return None
