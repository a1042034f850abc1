"""The requests with which a sequence that has a grammar goes on, on vLLM."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from tokenizers import Tokenizer

from gateway.harness import eventually
from support.processes import SMOL
from tercet_core.models.files import fetch_model
from tercet_core.models.grammar import GrammarTokenizer
from tercet_gateway.clients.vllm.grammar_resumer import GrammarResumer
from tercet_gateway.types.request import EngineRequest, Grammar, ModelRevision, SamplingParams


@pytest.fixture(scope="module")
def text():
    folder = fetch_model(SMOL, weights=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer, GrammarTokenizer(folder, tokenizer.get_vocab_size())


@pytest.mark.parametrize("biases", [0, 1020, 1024])
async def test_refused_tokens_are_ruled_out_within_what_vllms_sampler_holds(text, biases):
    """vLLM's API takes more than 1,024 biases, and its model runner then raises in the middle of a step."""
    tokenizer, grammar_tokenizer = text
    sampling = SamplingParams(0, logit_bias=dict.fromkeys(range(5000, 5000 + biases), 1.0))
    request = EngineRequest("smol", ModelRevision("", None), "", [1], sampling, stop_tokens=frozenset([2]))
    grammar, start = Grammar("start: /[a-z ]*/", lambda: grammar_tokenizer), Mock()
    request = replace(request, grammar=grammar, max_tokens=100)
    resumer = GrammarResumer(request, [tokenizer.token_to_id("a")], Mock(), start)
    await eventually(lambda: start.called, "the grammar to compile")
    for digit in map(tokenizer.token_to_id, "0123456789"):
        resumer.on_tokens([digit], (), None)
        fields = start.call_args.args[3]
        bias, allowed = fields.get("logit_bias", sampling.logit_bias), fields.get("allowed_token_ids", [])
        assert len(bias) <= 1024 and len(allowed) <= 1024
        assert digit not in allowed if allowed else bias[str(digit)] == -100
