"""From vLLM's KV events to the page keys that gateways compute."""

import random

import pytest

from support.kv_events import ROOT, block_hashes, offloaded, removed, short_keys, stored
from tercet_proto.keys import PAGE_TOKENS, root_key
from tercet_vllm.kv_events.pages import CachedPages

PROMPT = list(range(128))
HASHES = block_hashes(PROMPT, 32)


def after(*events, max_blocks=1000):
    pages = CachedPages(max_blocks)
    for event in events:
        pages.apply(event)
    return pages


@pytest.mark.parametrize("size", [1, 16, 32, 48, 128])
@pytest.mark.parametrize("seed", range(4))
def test_the_changes_add_up_to_the_pages_that_end_in_held_blocks(size, seed):
    chance, pages, told = random.Random(seed), CachedPages(1 << 20), set()
    prompts = [(root_key(b"", tenant), []) for tenant in "ab"]
    copies, keys_of = [], {}
    for _ in range(40):
        root, earlier = chance.choice(prompts)
        tokens = earlier[: chance.randrange(300)] + chance.choices(range(1 << 20), k=chance.randrange(140))
        prompts.append((root, tokens))
        hashes, keys = block_hashes(tokens, size, root), short_keys(tokens, root)
        for number, it in enumerate(hashes):
            keys_of[it] = keys[number * size // PAGE_TOKENS : (number + 1) * size // PAGE_TOKENS]
        hits = next((number for number, it in enumerate(hashes) if (it, "GPU") not in copies), len(hashes))
        if hashes[(start := chance.choice([hits, hits // 2])) :]:  # Twins compute the same blocks.
            pages.apply(stored(tokens, size, start, root))
            copies += [(it, "GPU") for it in hashes[start:]]
        for _ in range(chance.randrange(len(copies) // 4 + 1)):
            block_hash, medium = copies.pop(chance.randrange(len(copies)))
            pages.apply(removed(block_hash, medium=medium))
            if medium == "GPU" and chance.random() < 0.5:  # Its copy ended in the step that evicted it.
                pages.apply(offloaded(block_hash))
                copies.append((block_hash, "CPU"))
        added, gone = map(set, pages.take_changes())
        assert not added & told and gone <= told
        told = (told | added) - gone
        assert told == set(pages.keys) == {key for it, _ in copies for key in keys_of[it]}
    assert told and pages.complete and not pages.hybrid


def test_the_salt_is_found_among_an_adapter_and_images():
    first = ["tercet:adapter", ["f" * 64, 3], ROOT.hex()]
    assert list(after(stored(PROMPT, extra_keys=[first, None, None, None])).keys) == short_keys(PROMPT)


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_keys": None},
        {"extra_keys": [["another client's salt"]]},
        {"parent_block_hash": 1},
        {"block_hashes": HASHES[2:]},
        {"medium": "STORAGE"},
        {"kv_cache_spec_kind": "sliding_window"},
        {"type": "SomethingNew"},
    ],
)
def test_events_that_give_no_keys_leave_the_estimate_in_force(fields):
    pages = after(stored(PROMPT, **fields))
    assert not pages.keys and not pages.complete


def test_a_hybrid_model_is_followed_by_one_group_that_keeps_whole_prompts():
    window = stored(PROMPT, kv_cache_spec_kind="sliding_window", block_hashes=HASHES[3:])
    pages = after(window, stored(PROMPT, group_idx=1), stored(PROMPT, group_idx=2), removed(*HASHES))
    assert list(pages.keys) == short_keys(PROMPT) and pages.hybrid and pages.complete
    pages.apply(removed(*HASHES, group_idx=1))
    assert not pages.keys


def test_a_cache_beyond_the_limit_is_incomplete_until_vllm_clears_it():
    pages = after(stored(PROMPT), max_blocks=6)
    pages.take_changes()
    pages.apply(stored(PROMPT[::-1]))
    assert pages.take_changes() == ([], short_keys(PROMPT)) and not pages.complete
    pages.apply(stored(PROMPT))
    assert pages.keys and not pages.complete
    pages.apply({"type": "AllBlocksCleared"})
    assert pages.take_changes() == ([], []) and pages.complete
