"""The steady state of a pool under a fixed number of users, each with one request in flight.

A request holds half its output on average, and users who do not fit in memory wait. Replicas share the users
equally. The load's numbers may be arrays, so that many measured runs are predicted at once.
"""

from typing import NamedTuple

import numpy as np

from tercet.plan.layout import CandidateLayout, RoleLayout
from tercet.plan.replica import CHUNK_TOKENS, StepTime
from tercet.plan.windows import Amount

_BISECTIONS = 24


class Load(NamedTuple):
    """The tokens of each request, and the users of the whole pool."""

    prompt: Amount
    output: Amount
    users: Amount

    @property
    def context(self) -> Amount:
        return self.prompt + self.output / 2


class SteadyState(NamedTuple):
    """One decode replica's batch and step, and the seconds that make up TPOT and TTFT."""

    batch: Amount
    step: StepTime
    prompts: Amount
    """The part of TPOT that goes to other users' prompts."""
    reading: Amount
    """The time to read one's own prompt, with the fixed cost of a request."""
    behind_prompts: Amount
    for_memory: Amount
    sending: Amount = 0
    starved: Amount = False
    """Whether decode could take more requests than prefill and its link deliver."""

    @property
    def tpot(self) -> Amount:
        return self.step.seconds + self.prompts

    @property
    def ttft(self) -> Amount:
        return self.reading + self.sending + np.maximum(self.behind_prompts, self.for_memory)


def steady_state(layout: CandidateLayout, load: Load, link: float) -> SteadyState:
    """`link` is the bytes per second from one prefill replica to decode."""
    if layout.prefill:
        return _split(layout.prefill, layout.decode, load, link)
    return _unsplit(layout.decode, load)


def _unsplit(role: RoleLayout, load: Load) -> SteadyState:
    replica, (prompt, output, _) = role.replica, load
    users = np.maximum(load.users / role.replicas, 1)
    batch, constants = np.minimum(users, replica.sequences(load.context)), replica.constants
    step = replica.step(batch, load.context)
    delay = replica.prompt_delay(prompt, rows=batch)
    each_step = (batch - 1) / replica.data / output  # Users return in waves, so the groups read together.
    prompts = each_step * delay
    crowded = (each_step > 1) | (each_step * prompt > CHUNK_TOKENS)  # They share steps, and the rest wait.
    if np.any(crowded):
        tokens = np.clip(each_step * prompt, 1, CHUNK_TOKENS)
        shared = replica.prompt_delay(tokens, np.maximum(prompt - tokens, 0) / 2, batch)
        prompts = np.where(crowded, shared, prompts)
    writing = (output - 1) * (step.seconds + prompts)
    served = np.ceil(prompt / CHUNK_TOKENS) * step.seconds + delay
    backlog = users * replica.prompt_work(prompt) - writing - served
    ahead = np.maximum(constants.bunching * (batch - 1) / replica.data * delay, backlog)
    queued = (users / batch - 1) * (served + writing)
    return SteadyState(batch, step, prompts, constants.request_seconds + served, ahead, queued)


def _split(prefill: RoleLayout, decode: RoleLayout, load: Load, link: float) -> SteadyState:
    """Each user is at prefill, at decode or waiting. Little's law gives the batch that balances them."""
    reader, writer, (prompt, output, users) = prefill.replica, decode.replica, load
    reading = reader.constants.request_seconds + reader.prompt_seconds(prompt)
    sending = reader.sent_bytes.of(prompt) / link
    each = np.maximum(reader.prompt_share(prompt), sending) / prefill.replicas
    ahead = reader.constants.bunching * (users - 1) * each

    def writing(rows: Amount) -> Amount:
        return output * writer.step(np.maximum(rows, 1), load.context).seconds

    def cycle(rows: Amount) -> Amount:
        """The least time from one of a user's requests to the next, were memory no limit."""
        return np.maximum(reading + sending + ahead + writing(rows), users * each)

    high = np.minimum(users / decode.replicas, writer.sequences(load.context))
    low = np.zeros_like(high)
    for _ in range(_BISECTIONS):
        rows = (low + high) / 2
        too_few = rows * decode.replicas * cycle(rows) < users * writing(rows)
        low, high = np.where(too_few, rows, low), np.where(too_few, high, rows)
    served, batch = reading + sending + writing(high), np.maximum(high, 1)
    step, full = writer.step(batch, load.context), high == writer.sequences(load.context)
    return SteadyState(
        batch=batch,
        step=step,
        prompts=0,
        reading=reading + step.seconds,  # Decode writes the first token too.
        behind_prompts=cycle(high) - served,
        for_memory=np.where(full, users * writing(high) / (high * decode.replicas) - served, 0),
        sending=sending,
        starved=users * each > served + ahead,
    )
