"""The common ways to get a model's arithmetic wrong, so that a failed rule can name the cause.

Each fault is the shape of the model that a worker with that fault runs.
"""

from collections.abc import Iterator
from dataclasses import replace

from tercet_core.shape import Experts, ModelShape, YarnScaling

_Faults = Iterator[tuple[str, ModelShape]]


def model_faults(shape: ModelShape) -> _Faults:
    """Only those that are faults for this model."""
    faults = [*window_faults(shape), *_attention_faults(shape), *_multiplier_faults(shape)]
    if shape.experts:
        faults += [(name, replace(shape, experts=wrong)) for name, wrong in _expert_faults(shape.experts)]
    return ((name, wrong) for name, wrong in faults if wrong != shape)


def window_faults(shape: ModelShape) -> _Faults:
    if window := shape.sliding_window:
        yield "it ignores the sliding window", replace(shape, sliding_window=None)
        yield "it applies the window to full layers too", replace(shape, layers_without_window=frozenset())
        for wrong in {window + 1, window - 1} - {0}:
            yield wrong_window(wrong, window), replace(shape, sliding_window=wrong)


def wrong_window(found: int, right: int) -> str:
    return f"its window is {found} positions, not {right}; a token's own position is one of them"


def _attention_faults(shape: ModelShape) -> _Faults:
    yield "it ignores the scaling of RoPE", replace(shape, rope_scaling=None)
    if isinstance(yarn := shape.rope_scaling, YarnScaling):
        unscaled = replace(yarn, attention_factor=1.0)
        yield "it ignores YaRN's attention factor", replace(shape, rope_scaling=unscaled)
    yield "it applies RoPE in the layers that have none", replace(shape, layers_without_rope=frozenset())
    yield "it ignores the attention sinks", replace(shape, attention_sinks=False)
    if latent := shape.latent:
        other = replace(latent, interleaved=not latent.interleaved)
        yield "it pairs the rotary dimensions against rope_interleave", replace(shape, latent=other)


def _multiplier_faults(shape: ModelShape) -> _Faults:
    yield (
        "it scales scores by 1 / sqrt(head_size), not as the model does",
        replace(shape, attention_multiplier=None),
    )
    yield "it ignores embedding_multiplier", replace(shape, embedding_multiplier=1.0)
    yield "it ignores residual_multiplier", replace(shape, residual_multiplier=1.0)
    yield "it ignores logits_scaling", replace(shape, logits_divisor=1.0)


def _expert_faults(experts: Experts) -> Iterator[tuple[str, Experts]]:
    verb = "does not normalise" if experts.normalised else "normalises"
    yield f"it {verb} the chosen experts' weights", replace(experts, normalised=not experts.normalised)
    yield "it runs only each token's best expert", replace(experts, chosen=1)
    yield "it leaves out the shared experts", replace(experts, shared_size=0)
    yield "its experts use SiLU, not the model's clamped activation", replace(experts, activation=None)
    if routing := experts.grouped_routing:
        yield (
            "it ignores routed_scaling_factor",
            replace(experts, grouped_routing=replace(routing, scale=1.0)),
        )
        everywhere = replace(routing, chosen_groups=routing.groups)
        yield "it chooses experts from all groups", replace(experts, grouped_routing=everywhere)
