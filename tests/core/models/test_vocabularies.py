"""Tekken and tiktoken vocabularies, in the gateway and in grammars."""

import inspect
import json
import random

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from support.vocabularies import TEKKEN_CONTROLS, TOKENS, write_kimi, write_tekken
from tercet_core.errors import UnsupportedModelError
from tercet_core.models.files import folder_revision, tokenizer_digest
from tercet_core.models.grammar import GrammarMatcher, GrammarTokenizer
from tercet_core.models.ranks import RankedVocabulary
from tercet_core.models.tokenizer import needs_conversion, read_tokenizer, save_tokenizer
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.tokenizer import ModelTokenizer

SIZE, BYTES, FIRST_CONTROL = 320, TOKENS[:256], len(TOKENS)


def model_text(folder, template=None, **config):
    (folder / "config.json").write_text(json.dumps({"text_config": {"vocab_size": SIZE, **config}}))
    return ModelText(folder, "m", template)


def by_rank(piece, ranks):
    """tiktoken's rule: a whole piece is one token, or else the lowest rank merges first, from the left."""
    parts = [piece] if piece in ranks else [bytes([byte]) for byte in piece]
    while found := [
        (ranks[it], at) for at in range(len(parts) - 1) if (it := b"".join(parts[at : at + 2])) in ranks
    ]:
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return [ranks[part] for part in parts]


@pytest.mark.parametrize("seed", range(20))
def test_any_ranks_give_the_tokens_of_tiktokens_rule(seed):
    rng = random.Random(seed)

    def word(longest):
        return "".join(rng.choices("aab", k=rng.randint(2, longest))).encode()

    tokens = [*BYTES, *dict.fromkeys(word(5) for _ in range(25))]
    tokenizer = Tokenizer.from_str(json.dumps(RankedVocabulary(tokens, 0, ".+", {}).to_tokenizer()))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    for piece in (word(14) for _ in range(100)):
        assert tokenizer.encode(piece.decode()).ids == by_rank(piece, ranks)


def test_tekken_puts_its_controls_first_and_starts_a_raw_prompt_with_one(tmp_path):
    write_tekken(tmp_path)
    text = model_text(tmp_path)
    plain = [TEKKEN_CONTROLS + TOKENS.index(it) for it in (b"the", b" the", b"1", b"2")]
    assert text.encode_prompt("[INST]the the12", 99) == [1, 3, *plain]
    assert text.stop_tokens == {2}
    assert (text.tokenizer.token_id("<SPECIAL_23>"), text.tokenizer.token_id("unused")) == (23, None)


def test_a_newer_tekken_names_its_own_controls(tmp_path):
    listed = [{"rank": rank, "token_str": it} for rank, it in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    tokenizer = ModelTokenizer(write_tekken(tmp_path, special_tokens=listed))
    assert (tokenizer.token_id("[THINK]"), tokenizer.token_id("[INST]")) == (3, None)


def write_converted(folder, controls):
    """A `tokenizer.json` with the pattern that transformers' converter gives any ranks by default."""
    added = dict(enumerate(["<unk>", "<s>", "</s>", *(f"<SPECIAL_{it}>" for it in range(3, controls))]))
    pattern = inspect.signature(TikTokenConverter).parameters["pattern"].default
    vocabulary = RankedVocabulary([*BYTES, b"12", b"aB"], controls, pattern, added)
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary.to_tokenizer()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


@pytest.mark.parametrize(("controls", "pieces"), [(1000, ["1", "2", "a", "B"]), (9, ["12", "aB"])])
def test_only_tekkens_tokens_get_tekkens_pattern_and_every_reader_agrees(tmp_path, controls, pieces):
    text = model_text(write_converted(tmp_path, controls), vocab_size=1300)
    ids = text.encode_prompt("12aB", 99)
    assert [text.tokenizer.piece(it).decode() for it in ids] == pieces
    assert GrammarTokenizer(tmp_path, 1300).tokenizer.tokenize_str("12aB") == ids
    assert needs_conversion(tmp_path) == (controls == 1000)
    (target := tmp_path / "converted").mkdir()
    save_tokenizer(tmp_path, target)
    assert AutoTokenizer.from_pretrained(target).encode("12aB") == ids


@pytest.mark.parametrize("write", [write_tekken, lambda it: write_converted(it, 1000)])
def test_vllm_keeps_its_own_tekken_only_beside_weights_in_mistrals_format(tmp_path, write):
    write(tmp_path)
    own = ["tekken.json", "consolidated.safetensors"]
    assert needs_conversion(tmp_path, own[:1]) and not needs_conversion(tmp_path, own)
    for name in own:
        (tmp_path / name).touch()
    assert not needs_conversion(tmp_path)


def test_kimi_splits_digits_in_threes_and_han_apart_and_adds_no_start(tmp_path):
    write_kimi(tmp_path, [*TOKENS, "a中".encode(), "a文".encode()[:2], "aя".encode()])
    text = model_text(tmp_path)
    pieces = [text.tokenizer.piece(it) for it in text.encode_prompt("1234aя", 99)]
    assert pieces == [b"123", b"4", "aя".encode()]
    assert text.encode_prompt("a中a文", 99) == [*"a中a文".encode()]
    assert text.stop_tokens == {text.tokenizer.token_id("[EOS]")}


@pytest.mark.parametrize("write", [write_tekken, write_kimi])
def test_a_users_text_never_becomes_a_control_token(tmp_path, write):
    write(tmp_path)
    text = model_text(tmp_path, "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    controls = "[INST]</s><SPECIAL_21>[TOOL_CALLS][EOS]<|im_end|><|tool_call_begin|><|reserved_token_300|>"
    start, *middle, end = text.encode_chat([ChatMessage("user", (controls,))], 999).tokens
    assert {start, end} < text.tokenizer.special
    assert b"".join(map(text.tokenizer.piece, middle)).decode() == controls
    assert max(len(text.tokenizer.piece(token)) for token in middle) < 4


@pytest.mark.parametrize(("write", "marker"), [(write_tekken, 9), (write_kimi, FIRST_CONTROL + 3)])
def test_a_grammar_takes_controls_by_id_and_never_as_text(tmp_path, write, marker):
    write(tmp_path)
    text = model_text(tmp_path)
    (end,) = text.stop_tokens
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    matcher = GrammarMatcher(GrammarTokenizer(tmp_path, SIZE), f"start: <[{marker}]> /(?s:.*)/", [end])
    assert [*matcher.allowed()] == [marker]
    matcher.accept_tokens([marker])
    assert text.tokenizer.special.intersection(matcher.allowed()) == {end}
    assert matcher.allows(text.tokenizer.token_id("the"))


def test_an_end_token_that_is_only_a_default_in_the_config_ends_nothing(tmp_path):
    write_kimi(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": FIRST_CONTROL + 1}))
    text = model_text(tmp_path, eos_token_id=[ord("#"), FIRST_CONTROL + 2])
    assert text.stop_tokens == {FIRST_CONTROL + 1, FIRST_CONTROL + 2}
    assert GrammarMatcher(text.grammar_tokenizer(), 'start: "#"', text.stop_tokens).allows(ord("#"))


def test_kimis_code_is_compared_and_never_run(tmp_path):
    file = write_kimi(tmp_path)
    pattern = json.loads(read_tokenizer(file, SIZE))["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"]
    code = "raise SystemExit\nclass TikTokenTokenizer:\n    pat_str = '|'.join({!r})"
    (tmp_path / "tokenization_kimi.py").write_text(code.format(pattern.split("|", 1)))
    assert ModelTokenizer(file).token_id("the")
    (tmp_path / "tokenization_kimi.py").write_text(code.format([pattern, "x"]))
    with pytest.raises(UnsupportedModelError, match=r"pat_str in tokenization_kimi\.py is not the pattern"):
        ModelTokenizer(file)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda it: None, "has no tokenizer.json, tekken.json or tiktoken.model"),
        (lambda it: write_kimi(it, auto_map=None), "does not say how text is split"),
        (lambda it: write_kimi(it, added_tokens_decoder=None), "no added_tokens_decoder"),
        (lambda it: write_kimi(it, added_tokens_decoder={5: {"content": "x"}}), "gives the id 5"),
        (lambda it: write_kimi(it, TOKENS[1:]), "single byte"),
        (lambda it: write_kimi(it, [*TOKENS, b"th"]), "listed twice"),
        (lambda it: write_kimi(it).write_text("YQ== 0\nYg== 2"), "ranks do not count up"),
        (lambda it: write_kimi(it).write_text("version https://git-lfs.github.com/spec/v1"), "line 1 is not"),
        (lambda it: (it / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0"), "SentencePiece"),
        (lambda it: write_tekken(it, config={"version": "v13"}), "needs special_tokens"),
        (lambda it: write_tekken(it, vocab=[]), "each rank"),
        (lambda it: write_tekken(it, config=[]), "fields of a tokenizer"),
    ],
)
def test_a_vocabulary_that_would_need_a_guess_is_refused_with_the_cause(tmp_path, write, cause):
    write(tmp_path)
    with pytest.raises(UnsupportedModelError, match=cause):
        model_text(tmp_path)


def test_renaming_a_control_token_changes_a_folders_tokenizer(tmp_path):
    write_kimi(tmp_path)
    before = tokenizer_digest(folder_revision(tmp_path))
    write_kimi(tmp_path, added_tokens_decoder={FIRST_CONTROL: {"content": "[NEW]"}})
    assert before and before != tokenizer_digest(folder_revision(tmp_path))
