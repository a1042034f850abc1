"""A refusal says what is wrong. Its code is tested by the rules of `tercet conform`, in tests/cli/conform."""

import math

import pytest


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [320]}, "vocabulary"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"sampling": {"temperature": math.nan}}, "temperature"),
        ({"sampling": {"top_p": 1.5}}, "top_p"),
        ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"sampling": {"logit_bias": {5: math.inf}}}, "finite"),
        ({"sampling": {"top_logprobs": 65}}, "top_logprobs"),
        ({"max_tokens": 8192}, "8193 tokens"),
        ({"model": "other"}, "other"),
    ],
)
async def test_a_refused_start_names_the_cause(decode, fields, cause):
    assert cause in (await decode.generate(**({"prompt": [5]} | fields))).failure.message
