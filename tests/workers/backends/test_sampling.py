"""Sampling against a plain version that sorts the whole vocabulary in 64 bits."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tercet_workers.backends.base import Row, Sampling
from workers.backends.harness import WHOLE_VOCABULARY, by_token, open_backend, random_tokens

VOCABULARY = 1301
PROMPT, LENGTH = 12, 30


@pytest.fixture
def sampler(checkpoint, kind):
    return Sampler(checkpoint("ragged"), kind)


class Sampler:
    """Samples after one sequence, whose tokens repeat within the output and from the prompt."""

    def __init__(self, folder, kind):
        self.backend = open_backend(folder, kind)
        self.tokens = random_tokens(folder, LENGTH)
        self.tokens[20:24] = self.tokens[14:18]
        self.tokens[25] = self.tokens[14]
        self.tokens[26] = self.tokens[3]
        self.backend.run([Row(self.tokens, 0, LENGTH, [0])])
        self.logprobs = by_token(self.sample(Sampling(top_logprobs=WHOLE_VOCABULARY)))

    def sample(self, sampling, allowed=None):
        masks = () if allowed is None else [mask_of(allowed)]
        return self.backend.run([Row(self.tokens, LENGTH - 1, LENGTH, [0], 1, sampling, PROMPT, masks)])[0][0]

    def logits(self):
        """Log probabilities hide a constant, which a repetition penalty shows since it scales from 0."""
        token, other = self.tokens[0], next(t for t in range(VOCABULARY) if t not in self.tokens)
        # With a penalty this large, a positive score becomes 0. Find the bias that lifts the other past it.
        low, high = -50.0, 50.0
        for _ in range(30):
            bias = (low + high) / 2
            sampling = Sampling(repetition_penalty=1e12, logit_bias={token: 100, other: bias})
            low, high = (low, bias) if self.sample(sampling, [token, other]).token == other else (bias, high)
        return self.logprobs - self.logprobs[other] - low


def mask_of(allowed):
    return np.packbits(np.isin(np.arange(VOCABULARY), allowed), bitorder="little").tobytes()


def distribution(logits, tokens, sampling, allowed=None):
    scores = logits.copy()
    for token, bias in sampling.logit_bias.items():
        scores[token] += bias
    for token in set(tokens):
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(tokens[PROMPT:]).items():
        scores[token] -= sampling.presence_penalty + count * sampling.frequency_penalty
    if allowed is not None:
        scores[np.setdiff1d(np.arange(VOCABULARY), allowed)] = -np.inf
    ranked = np.argsort(-scores, kind="stable")
    if sampling.temperature == 0:
        return (np.arange(VOCABULARY) == ranked[0]).astype(float)
    weights = np.exp((scores - scores.max()) / sampling.temperature)
    weights[ranked[sampling.top_k or VOCABULARY :]] = 0
    kept = np.searchsorted(np.cumsum(weights[ranked]), sampling.top_p * weights.sum()) + 1
    weights[ranked[kept:]] = 0
    weights[weights < sampling.min_p] = 0
    return weights / weights.sum()


def uniform(seed, choice, position):
    """The documented draw: SplitMix64's step, applied to each in turn."""
    state = 0
    for part in (seed, choice, position):
        state = ((state ^ part) + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return (state >> 11) / 2**53


def random_sampling(rng, tokens):
    def sometimes(value, default):
        return value if rng.random() < 0.4 else default

    # Lifting the sequence's own tokens makes the penalties matter.
    biased = [*rng.sample(range(VOCABULARY), 5), *tokens]
    return Sampling(
        temperature=rng.choice([0, 0.1, 0.7, 1, 1, 2]),
        top_p=sometimes(rng.choice([0, 0.99, rng.random()]), 1.0),
        top_k=sometimes(rng.choice([1, 2, 40, VOCABULARY - 1, VOCABULARY, 2**40]), 0),
        min_p=sometimes(rng.choice([1, rng.random() ** 3]), 0.0),
        seed=rng.getrandbits(64),
        choice=rng.randrange(8),
        presence_penalty=sometimes(rng.uniform(-2, 2), 0.0),
        frequency_penalty=sometimes(rng.uniform(-2, 2), 0.0),
        repetition_penalty=sometimes(rng.uniform(0.5, 2), 1.0),
        logit_bias=sometimes({token: rng.uniform(-3, 7) for token in biased}, {}),
    )


def test_any_settings_draw_the_token_that_the_plain_version_does(sampler, kind):
    rng, logits = random.Random(0), sampler.logits()
    for _ in range(400 if kind == "torch" else 1500):
        sampling = random_sampling(rng, sampler.tokens)
        allowed = rng.choice([None, None, rng.sample(range(VOCABULARY), rng.choice([1, 3, 600]))])
        chances = distribution(logits, sampler.tokens, sampling, allowed)
        token = sampler.sample(sampling, allowed).token
        draw = uniform(sampling.seed, sampling.choice, LENGTH)
        assert chances[token] > 0, sampling
        assert chances[:token].sum() - 1e-4 <= draw <= chances[: token + 1].sum() + 1e-4, sampling


@pytest.mark.parametrize("varied", ["seed", "choice"])
def test_consecutive_seeds_and_choices_follow_the_distribution(checkpoint, isa, varied):
    sampler = Sampler(checkpoint("ragged"), isa)
    sampling, draws = Sampling(temperature=1, top_k=10), 2000
    expected = draws * distribution(sampler.logprobs, sampler.tokens, sampling)
    counts = Counter(sampler.sample(replace(sampling, **{varied: n})).token for n in range(draws))
    chi_squared = sum(
        (counts[token] - expected[token]) ** 2 / expected[token] for token in expected.nonzero()[0]
    )
    assert chi_squared < 33.7  # Passed 9,999 times in 10,000, with 9 degrees of freedom.


def test_samples_with_different_settings_share_a_step(sampler):
    rng = random.Random(2)
    allowed = [rng.choice([None, rng.sample(range(VOCABULARY), 50)]) for _ in range(40)]
    settings = [replace(random_sampling(rng, sampler.tokens), top_logprobs=n % 3 or None) for n in range(40)]
    rows = [
        Row(sampler.tokens, LENGTH - 1, LENGTH, [0], 1, sampling, PROMPT, [tokens and mask_of(tokens)])
        for sampling, tokens in zip(settings, allowed, strict=True)
    ]
    for [together], sampling, tokens in zip(sampler.backend.run(rows), settings, allowed, strict=True):
        alone = sampler.sample(sampling, tokens)
        assert together[:2] == pytest.approx(alone[:2], abs=0.01)
        assert dict(together.top) == pytest.approx(dict(alone.top), abs=0.01)


def test_logprobs_are_the_models_own_whatever_the_settings(sampler):
    rng = random.Random(1)
    likeliest = sorted(sampler.logprobs, reverse=True)
    assert np.exp(sampler.logprobs).sum() == pytest.approx(1, abs=1e-5)
    for count in (0, 1, 2, 20, VOCABULARY, VOCABULARY + 1):
        sampling = replace(random_sampling(rng, sampler.tokens), top_logprobs=count)
        sampled = sampler.sample(sampling, range(0, VOCABULARY, 2))
        assert sampled.logprob == sampler.logprobs[sampled.token]
        # Different logits can round to one log probability, so this does not fix the order of tokens.
        assert list(dict(sampled.top).values()) == likeliest[:count]
        assert all(logprob == sampler.logprobs[token] for token, logprob in sampled.top)
    assert sampler.sample(Sampling())[1:] == (None, ())


def test_of_equal_scores_the_lowest_token_wins(sampler):
    tied = Sampling(logit_bias=dict.fromkeys([1300, 900, 40, 700], 1e20))
    assert sampler.sample(tied).token == 40
    two = replace(tied, temperature=1, top_k=2)
    assert {sampler.sample(replace(two, seed=seed)).token for seed in range(40)} == {40, 700}


def test_each_sample_of_a_row_has_its_own_mask(sampler):
    row = Row(sampler.tokens, LENGTH - 3, LENGTH, [0], 3, masks=[mask_of([1300]), mask_of([0]), None])
    assert [sampled.token for sampled in sampler.backend.run([row])[0]] == [
        1300,
        0,
        sampler.logprobs.argmax(),
    ]


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-30, 1, 1e300])
@pytest.mark.parametrize("bias", [-np.inf, -3e38, np.nan, 3e38, np.inf])
def test_extreme_numbers_still_give_an_allowed_token(sampler, temperature, bias):
    for limits in (
        {},
        {"top_k": 2},
        {"top_p": 0.5},
        {"top_p": 0},
        {"min_p": 1},
        {"repetition_penalty": 1e-300},
    ):
        for allowed in ([5], [5, 600, sampler.tokens[0]]):
            sampling = Sampling(temperature, logit_bias={5: bias, 6: bias}, top_logprobs=2, **limits)
            assert sampler.sample(sampling, allowed).token in allowed


@pytest.mark.parametrize("fill", [b"\xff\xff", b"\x80\x7f", b"\x7f\x7f"], ids=["nan", "infinite", "largest"])
def test_a_page_of_nonsense_spoils_only_its_own_row(sampler, kind, fill):
    backend, sampling = sampler.backend, Sampling(temperature=1, top_p=0.9, top_k=5, top_logprobs=3)
    backend.import_page(1, fill * (len(backend.export_page(1)) // 2))
    sound = Row(sampler.tokens, LENGTH - 1, LENGTH, [0], 1, sampling)
    [spoilt], beside = backend.run([replace(sound, pages=[1]), sound])
    assert 0 <= spoilt.token < VOCABULARY
    assert not np.isnan(spoilt.logprob)
    [alone] = backend.run([sound])
    if kind == "torch":  # Its sums depend on the batch.
        assert beside[0][:2] == pytest.approx(alone[0][:2], abs=0.01)
    else:
        assert beside == alone
