"""The rule for a decode worker that reports a prompt's log probabilities."""

from asyncio import to_thread
from typing import Any

import numpy as np

from tercet.conform.errors import NotTestedError, require
from tercet.conform.rules.base import RuleList
from tercet.conform.session import new_tenant
from tercet.conform.tolerances import LOGPROB_TOLERANCE
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.keys import PAGE_TOKENS

RULES = RuleList()

_TOP = 2


@RULES.add("describe", "events", "answers")
async def prompt_logprobs(worker: WorkerUnderTest) -> None:
    """Each prompt token but the first is scored by the first output token, even when the prompt is cached."""
    if not worker.model.prompt_logprobs:
        raise NotTestedError("its model does not have `prompt_logprobs`, so it gets no requests to score")
    prompt = worker.expected.prompt[: 2 * PAGE_TOKENS + 6]
    count = len(prompt) - 1
    right = (await to_thread(worker.expected.reference.logprobs, prompt[:-1], count))[
        range(count), prompt[1:]
    ]
    fields = {"prompt": prompt, "tenant": new_tenant(), "prompt_logprobs": True, "max_tokens": 2}
    async with worker.session() as session:
        for state in ("new", "cached"):
            run = await session.generate(sampling={"top_logprobs": _TOP}, **fields)
            entries = [entry for event in run.events for entry in event.prompt_logprobs]
            require(len(entries) == count, f"a {state} prompt had {len(entries)} entries, not {count}")
            first = next((number for number, event in enumerate(run.events) if event.tokens), len(run.events))
            require(
                not any(it.prompt_logprobs for it in run.events[first + 1 :]), "an entry came after a token"
            )
            counts = {len(it) for entry in entries for it in (entry.top_tokens, entry.top_logprobs)}
            require(counts == {_TOP}, "top_logprobs must give as many tokens as asked for")
            error = np.abs(right - [entry.logprob for entry in entries]).mean()
            require(
                error <= LOGPROB_TOLERANCE, f"a {state} prompt's logprobs are off by {error:.2f} on average"
            )
        invalid: dict[str, dict[str, Any]] = {
            "without top_logprobs": {},
            "with output": {"sampling": {"top_logprobs": 0}, "output": [1]},
        }
        for case, more in invalid.items():
            run = await session.start(**fields, **more)
            await session.until(lambda: run.ending)  # noqa: B023
            require(run.ending == "CODE_INVALID", f"{case}, it ended with {run.ending}, not CODE_INVALID")
