"""Tokens to text, against the tokenizer's own decoding of the whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.output.processor import OutputProcessor, StopChecker
from tercet_gateway.types.request import Logprobs

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
TEXTS = st.text(
    st.sampled_from("the a\n.é日本語🦜👩‍🔬\ufffd") | st.characters(codec="utf-8", exclude_characters="▁")
)
SIZES = st.lists(st.integers(1, 4), min_size=1)


@pytest.fixture(scope="module")
def tokenizer(text_folder):
    return Tokenizer.from_file(str(text_folder / "tokenizer.json"))


def cut(items, sizes):
    pieces, start = [], 0
    while start < len(items):
        size = sizes[len(pieces) % len(sizes)]
        pieces.append(items[start : start + size])
        start += size
    return pieces


def run(model_text, ids, sizes, stops=(), finish="length", continues_text=False, scoring=True):
    output = OutputProcessor(model_text.tokenizer, stops, None if continues_text else OutputFormat("never"))
    pieces, scored = [], []
    batches = cut(ids, sizes)
    for number, batch in enumerate(batches, 1):
        logprobs = [Logprobs(-1.0, ())] * len(batch) * scoring
        pieces.append(output.feed(batch, logprobs, finish if number == len(batches) else None))
        scored += output.take_scored()
        if output.finish:
            break
    return output, pieces, scored


@seeded
@given(text=TEXTS, sizes=SIZES)
def test_characters_that_span_tokens_come_out_whole(model_text, tokenizer, text, sizes):
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    output, pieces, scored = run(model_text, ids, sizes)
    assert "".join(pieces) == tokenizer.decode(ids)
    assert output.tokens == len(scored) == len(ids)
    unscored, same_pieces, _ = run(model_text, ids, sizes, scoring=False)
    assert (unscored.tokens, same_pieces) == (len(ids), pieces)


@pytest.mark.parametrize("text_folder", ["byte-level"], indirect=True)
@seeded
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 50_000)), sizes=SIZES)
def test_any_tokens_decode_as_the_tokenizer_does(model_text, tokenizer, ids, sizes):
    """Broken UTF-8, control tokens and ids past the tokenizer's last among them."""
    for scoring in (True, False):
        assert "".join(run(model_text, ids, sizes, scoring=scoring)[1]) == tokenizer.decode(ids)


def test_a_completion_keeps_the_space_before_its_first_word(model_text, tokenizer):
    prompt, whole = (tokenizer.encode(text).ids for text in ("in", "in the end"))
    assert "".join(run(model_text, whole[len(prompt) :], [1], continues_text=True)[1]) == " the end"


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if matched := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            return end - max(map(len, matched))
    return None


@settings(seeded, max_examples=500)
@given(text=st.text("abc"), stops=st.lists(st.text("abc", max_size=4), max_size=3), sizes=SIZES)
def test_stops_cut_at_the_first_match_and_hold_back_no_more_than_they_must(text, stops, sizes):
    finder, sent = StopChecker(stops), ""
    for piece in cut(text, sizes):
        sent += finder.feed(piece)
        if finder.found:
            break
        assert not finder.held or any(stop.startswith(finder.held) for stop in stops)
    assert sent + finder.held == text[: first_stop(text, stops)]
    assert bool(finder.found) == (first_stop(text, stops) is not None)


@seeded
@given(text=TEXTS, span=st.tuples(st.integers(0, 12), st.integers(1, 5)), sizes=SIZES)
def test_a_stop_gives_one_result_however_tokens_arrive(model_text, tokenizer, text, span, sizes):
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    whole = tokenizer.decode(ids)
    stops = [whole[span[0] : sum(span)], whole[-2:] + "never"]
    output, pieces, scored = run(model_text, ids, sizes, stops)
    one_by_one, _, scored_one_by_one = run(model_text, ids, [1], stops)
    kept = whole[: first_stop(whole, stops)]
    assert "".join(pieces) == "".join(run(model_text, ids, [1], stops, scoring=False)[1]) == kept
    assert (output.tokens, output.finish, scored) == (one_by_one.tokens, one_by_one.finish, scored_one_by_one)
    assert kept == whole or all(token.offset < len(kept) for token in scored)


def test_the_token_that_ends_an_answer_is_counted_but_not_shown(model_text, tokenizer):
    ids = tokenizer.encode("the", add_special_tokens=False).ids
    output, pieces, scored = run(model_text, ids, [1], finish="stop")
    assert (output.tokens, output.finish, pieces, scored) == (1, "stop", [""], [])
