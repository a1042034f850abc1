"""Rules for a decode worker on its own. The suite plays the gateway."""

import math
from typing import Any

import grpc

from tercet.conform.errors import NotTestedError, ViolationError, require
from tercet.conform.rules.base import RuleList
from tercet.conform.session import new_tenant
from tercet.conform.tolerances import LOGPROB_TOLERANCE
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.v1 import worker_pb2 as pb

RULES = RuleList()

_MAX_TOP_LOGPROBS = 64
_DRAWS = {"temperature": 1e6, "top_k": 8, "logit_bias": {token: 200 * token for token in range(1, 9)}}
"""Eight nearly equal chances in a fixed order, so that rounding in the model does not change a draw."""


@RULES.add()
async def events(worker: WorkerUnderTest) -> None:
    """A sequence has one prompt report by its first token, then max_tokens tokens and FINISH_LENGTH."""
    async with worker.session() as session:
        run = await session.generate(prompt=worker.expected.prompt[:5], max_tokens=4)
    require(len(run.tokens) == 4, f"it had {len(run.tokens)} tokens where max_tokens was 4")
    require(run.ending == "FINISH_LENGTH", f"it ended with {run.ending}")
    require(not run.report.transferred_tokens, "it reports transferred tokens, but had no prefill worker")
    first = next(event for event in run.events if event.tokens or event.HasField("prompt"))
    require(first.HasField("prompt"), "a token came before the prompt report")


@RULES.add("describe", "events")
async def answers(worker: WorkerUnderTest) -> str:
    """Greedy tokens and their logprobs are the reference's, while another sequence runs."""
    async with worker.session() as session:
        other = await session.start(prompt=worker.expected.random_tokens(40, seed=1), max_tokens=8)
        run = await session.generate(**worker.expected.scored(4))
        await session.finished(other)
    measured = await worker.expected.require_logprobs(run)
    for entry in run.logprobs:
        top = list(entry.top_logprobs)
        require(top == sorted(top, reverse=True), "top_logprobs are not likeliest first")
        require(entry.logprob >= top[0] - 1e-3, "at temperature 0 it did not take the likeliest token")
    return measured


@RULES.add("events")
async def stop_tokens(worker: WorkerUnderTest) -> None:
    """A stop token, forced by logit_bias, is sent and ends the sequence with FINISH_STOP."""
    async with worker.session() as session:
        run = await session.generate(max_tokens=4, stop_tokens=[6, 7], sampling={"logit_bias": {7: 1000}})
    require((run.tokens, run.ending) == ([7], "FINISH_STOP"), f"it sent {run.tokens} and {run.ending}")


@RULES.add("describe", "events")
async def grammars(worker: WorkerUnderTest) -> None:
    """A grammar outweighs logit_bias, also when resuming, and then allows only a stop token."""
    if not worker.model.grammars:
        raise NotTestedError("its model does not have `grammars`, so it gets no requests with tools")
    fields = {"max_tokens": 8, "stop_tokens": [7], "sampling": {"logit_bias": {7: 1000, 9: 500}}}
    async with worker.session() as session:
        for output in ([], [40]):
            run = await session.generate(grammar="start: <[40]> <[41]>", output=output, **fields)
            require(output + run.tokens == [40, 41, 7], f"after {output} it sent {run.tokens}")
        run = await session.start(grammar="start: missing", **fields)
        await session.until(lambda: run.ending)
    require(run.ending == "CODE_INVALID", f"a wrong grammar ended with {run.ending}")


@RULES.add("events")
async def repeats(worker: WorkerUnderTest) -> None:
    """Events may hold several tokens, yet penalties, stops, max_tokens and logprobs apply to each."""
    # Token 5 wins ten times, until the penalty puts it below 7. A worker that drafts would guess more of it.
    sampling = {"logit_bias": {5: 20_000, 7: 10_500}, "frequency_penalty": 1000, "top_logprobs": 0}
    fields = {"prompt": [5] * 40, "stop_tokens": [7], "sampling": sampling}
    async with worker.session() as session:
        for limit, right in [(24, [5] * 10 + [7]), (6, [5] * 6)]:
            run = await session.generate(max_tokens=limit, **fields)
            require(run.tokens == right, f"it sent {run.tokens}, not {right}")
            scored = all(len(event.logprobs) == len(event.tokens) for event in run.events)
            require(scored, "an event did not have a logprobs entry for each of its tokens")


@RULES.add("events")
async def resuming(worker: WorkerUnderTest) -> None:
    """A draw depends on the seed, the choice and the position alone, so a resumed sequence goes on alike."""
    async with worker.session() as session:

        async def draw(output: list[int], **sampling: int) -> list[int]:
            return (await session.generate(max_tokens=12, output=output, sampling=_DRAWS | sampling)).tokens

        whole = await draw([], seed=1)
        require(set(whole) <= set(range(1, 9)), "it drew a token outside top_k")
        require(await draw([], seed=1) == whole, "the same seed gave other tokens")
        require(await draw([], seed=2) != whole, "another seed gave the same tokens")
        require(await draw([], seed=1, choice=1) != whole, "another choice gave the same tokens")
        rest = await draw(whole[:5], seed=1)
    require(rest == whole[5:], f"resumed after 5 tokens it sent {rest}, not {whole[5:]}")


@RULES.add("describe", "events", "answers", "resuming")
async def flex(worker: WorkerUnderTest) -> None:
    """A flex sequence gets the same draws and logprobs as any other, and ends while others come and go."""
    async with worker.session() as session:
        drawn = {"max_tokens": 12, "sampling": _DRAWS | {"seed": 1}}
        scored = await session.start(**worker.expected.scored(4), flex=True)
        flexible, plain = await session.start(flex=True, **drawn), await session.generate(**drawn)
        for run in (scored, flexible):
            await session.finished(run)
    require(flexible.tokens == plain.tokens, f"as flex it sent {flexible.tokens}, not {plain.tokens}")
    error = await worker.expected.logprob_error(scored)
    require(error <= LOGPROB_TOLERANCE, f"as flex, logprobs are off by {error:.2f}")


@RULES.add("events")
async def flex_limits(worker: WorkerUnderTest) -> None:
    """A flex sequence may have max_flex_tokens, and no more."""
    limit, context = worker.model.max_flex_tokens, worker.reference.shape.max_context
    if limit <= worker.model.max_tokens:
        raise NotTestedError("max_flex_tokens is not above max_tokens")
    require(limit <= context, f"max_flex_tokens is {limit}; the model has {context}")
    async with worker.session() as session:
        longest, over = [await session.start(max_tokens=count, flex=True) for count in (limit - 1, limit)]
        await session.until(lambda: all(run.tokens or run.ending for run in (longest, over)))
    require(longest.tokens, f"a sequence of exactly max_flex_tokens ended with {longest.ending}")
    ending = "tokens" if over.tokens else over.ending
    require(ending == "CODE_TOO_LONG", f"one token too many gave {ending}, not CODE_TOO_LONG")


@RULES.add("events")
async def tenants(worker: WorkerUnderTest) -> None:
    """No tenant hits another's cached pages."""
    async with worker.session() as session:
        for _ in range(2):
            cached = (
                await session.generate(prompt=worker.expected.prompt, tenant=new_tenant())
            ).report.cached_tokens
            require(not cached, f"a new tenant had {cached} cached tokens")


@RULES.add("events")
async def start_errors(worker: WorkerUnderTest) -> None:
    """Each bad Start fails alone, with the code in the protocol's table."""
    vocabulary = worker.model.vocabulary_size
    invalid: dict[str, dict[str, Any]] = {
        "an empty prompt": {"prompt": []},
        "a prompt token past the vocabulary": {"prompt": [vocabulary]},
        "the token 2^32 - 1": {"prompt": [2**32 - 1]},
        "an output token past the vocabulary": {"output": [vocabulary], "max_tokens": 2},
        "max_tokens 0": {"max_tokens": 0},
        "output as long as max_tokens": {"output": [1]},
        "temperature -1": {"sampling": {"temperature": -1}},
        "temperature NaN": {"sampling": {"temperature": math.nan}},
        "top_p 1.5": {"sampling": {"top_p": 1.5}},
        "min_p -1": {"sampling": {"min_p": -1}},
        "repetition_penalty 0": {"sampling": {"repetition_penalty": 0}},
        "a biased token past the vocabulary": {"sampling": {"logit_bias": {vocabulary: 1}}},
        "an infinite bias": {"sampling": {"logit_bias": {1: math.inf}}},
        "top_logprobs 65": {"sampling": {"top_logprobs": _MAX_TOP_LOGPROBS + 1}},
    }
    cases = [(case, fields, "CODE_INVALID") for case, fields in invalid.items()]
    cases.append(("one token too many", {"max_tokens": worker.model.max_tokens}, "CODE_TOO_LONG"))
    cases.append(("another model", {"model": new_tenant()}, "CODE_UNAVAILABLE"))
    async with worker.session() as session:
        good = session.prepare(max_tokens=4)
        bad = [(case, session.prepare(**fields), right) for case, fields, right in cases]
        await session.call.write(pb.Command(starts=[good.start, *(run.start for _, run, _ in bad)]))
        await session.until(lambda: all(run.ending or run.tokens for _, run, _ in bad))
        await session.finished(good)
    wrong = [
        f"{case} gave {'tokens' if run.tokens else run.ending}, not {right}"
        for case, run, right in bad
        if run.tokens or run.ending != right
    ]
    require(not wrong, "; ".join(wrong))


@RULES.add("events")
async def limits(worker: WorkerUnderTest) -> None:
    """The longest sequence is accepted, and so are the extremes of sampling."""
    extremes = [
        {"temperature": 1e-38, "top_p": 0, "min_p": 1, "top_logprobs": _MAX_TOP_LOGPROBS},
        {"temperature": 3e38, "top_k": 2**32 - 1, "seed": 2**64 - 1, "choice": 2**32 - 1},
        {"temperature": 1, "repetition_penalty": 1e-38, "frequency_penalty": -3e38},
        {"temperature": 1, "logit_bias": dict.fromkeys(range(256), -3e38), "presence_penalty": 3e38},
    ]
    async with worker.session() as session:
        for run in [await session.start(max_tokens=4, sampling=sampling) for sampling in extremes]:
            highest = max((await session.finished(run)).tokens, default=0)
            require(highest < worker.model.vocabulary_size, f"token {highest} is not in the vocabulary")
        longest = await session.start(max_tokens=worker.model.max_tokens - 1)
        await session.until(lambda: longest.tokens or longest.ending)
    require(longest.tokens, f"a sequence of exactly the model's max_tokens ended with {longest.ending}")


@RULES.add()
async def id_in_use(worker: WorkerUnderTest) -> None:
    """A Start with a running sequence's id ends the session with INVALID_ARGUMENT."""
    async with worker.session() as session:
        run = session.prepare(max_tokens=worker.model.max_tokens - 1)
        await session.call.write(pb.Command(starts=[run.start, run.start]))
        try:
            await session.until(lambda: len(run.tokens) > 16)
        except grpc.aio.AioRpcError as error:
            require(error.code() == grpc.StatusCode.INVALID_ARGUMENT, f"it ended with {error.code().name}")
        else:
            raise ViolationError("the session went on")


@RULES.add()
async def decode_role(worker: WorkerUnderTest) -> None:
    """A Prefill call gets UNIMPLEMENTED."""
    status = await worker.prefill_status()
    require(status == "UNIMPLEMENTED", f"it gave {status}")


@RULES.add("events")
async def leaks(worker: WorkerUnderTest) -> None:
    """A finished sequence holds no pages."""
    async with worker.session() as session, worker.no_leaks("a sequence finished"):
        await session.generate(prompt=worker.expected.prompt, max_tokens=2)


@RULES.add("events", "leaks")
async def cancellation(worker: WorkerUnderTest) -> None:
    """A cancel, or the end of the session, frees a sequence. Repeated and unknown cancels are ignored."""
    room = worker.model.max_tokens - 1
    async with worker.session() as session:
        async with worker.no_leaks("a cancel"):
            run = session.prepare(max_tokens=room)
            await session.call.write(pb.Command(starts=[run.start], cancels=[run.start.id]))
            await session.generate()
        await session.call.write(pb.Command(cancels=[run.start.id, 2**64 - 1]))
        await session.generate()
        require(len(run.tokens) < room, "a cancelled sequence ran to its end")
    async with worker.no_leaks("the session was cancelled"), worker.session() as session:
        run = await session.start(max_tokens=room)
        await session.until(lambda: run.events)
