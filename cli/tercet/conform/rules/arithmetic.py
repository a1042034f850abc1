"""The rule that finds a mistake in a model's arithmetic even where it stays within the tolerances.

Ignored attention sinks, for one, can change the numbers by less than the tolerances allow for rounding. But
rounding does not bring a right worker much nearer to a wrong model than to the right one.
"""

from asyncio import to_thread
from collections.abc import Callable
from dataclasses import replace

from tercet.conform.errors import require
from tercet.conform.model_faults import model_faults
from tercet.conform.pages import joined_kv
from tercet.conform.reference.model import ReferenceModel
from tercet.conform.rules.base import RuleList
from tercet.conform.worker import WorkerUnderTest
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.v1 import worker_pb2 as pb

RULES = RuleList()

_TOKENS = 3 * PAGE_TOKENS
"""The reference runs once for each mistake, so the prompt is short."""
_MUCH_NEARER = 0.5


@RULES.add("describe", "events", "answers", "frames", "page-layout", "page-rope", "page-values")
async def arithmetic(worker: WorkerUnderTest) -> str:
    """No common mistake in RoPE, sinks, multipliers or experts explains its numbers better than the model."""
    reference = worker.expected.reference
    if not (faults := dict(model_faults(reference.shape))):
        return "none is possible with this model"
    error_from = await _measure(worker)
    right = await to_thread(error_from, reference)
    fits = {name: await to_thread(error_from, replace(reference, shape=it)) for name, it in faults.items()}
    best = min(fits, key=fits.__getitem__)
    message = f"it is off by {right:.3f} from the model, but by {fits[best]:.3f} from one with this mistake"
    require(fits[best] >= _MUCH_NEARER * right, f"{message}: {best}")
    return f"{len(faults)} compared"


async def _measure(worker: WorkerUnderTest) -> Callable[[ReferenceModel], float]:
    """Asks the worker once, and gives a function for how far its reply is from a model's."""
    expected = worker.expected
    prompt = expected.paged[:_TOKENS]
    if worker.info.role == pb.ROLE_PREFILL:
        kv = joined_kv(await worker.prefill(tokens=prompt))
        return lambda model: expected.kv_error(kv, model.kv(prompt))
    async with worker.session() as session:
        run = await session.generate(**expected.scored(8) | {"prompt": prompt})
    expected.require_scored(run)
    return lambda model: expected.error_from(run, model.logprobs(prompt + run.tokens[:-1], len(run.tokens)))
