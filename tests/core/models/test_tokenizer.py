"""A tokenizer may have more or fewer tokens than the model. Grammars and prompts use only those of both."""

import json

import pytest
from tokenizers import Tokenizer

from support.checkpoints import END_OF_TURN, write_tokenizer
from tercet_core.models.grammar import GrammarMatcher, GrammarTokenizer
from tercet_gateway.text.tokenizer import ModelTokenizer

TEXT = "the user thinks <tag> overword <|pad|>"


@pytest.mark.parametrize("size", [270, 300, 301, 303, 333])
def test_only_ids_of_the_model_and_of_the_tokenizer_are_used(tmp_path, size):
    write_tokenizer(tmp_path, 300)
    tokenizer = Tokenizer.from_file(str(file := tmp_path / "tokenizer.json"))
    tokenizer.add_tokens(["overword"])
    tokenizer.add_special_tokens(["<|pad|>", "<|stop|>"])
    tokenizer.save(str(file))
    assert tokenizer.get_vocab_size() == 303
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": [END_OF_TURN, 302]}))
    vocabulary, lexicon = ModelTokenizer(file, size), GrammarTokenizer(tmp_path, size)

    prompt = vocabulary.encode_prompt(TEXT)
    assert max(prompt) < size and vocabulary.decode(prompt) == TEXT
    free = GrammarMatcher(lexicon, "start: /(?s:.*)/", [END_OF_TURN])
    assert max(free.allowed()) < min(size, 303)
    fixed, written = GrammarMatcher(lexicon, 'start: "the user overword"', [END_OF_TURN]), []
    while (token := max(fixed.allowed())) != END_OF_TURN:
        written.append(token)
        fixed.accept_tokens([token])
    assert max(written) < size and vocabulary.decode(written) == "the user overword"
