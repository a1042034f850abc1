"""Reads users' arguments for `vllm serve` as vLLM will, as far as Tercet depends on them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from tercet_core.errors import FieldError, FieldPath

_REACH = "gateways could not reach the server"
_QUEUE = "its refusals would count as failures of the server; use gateway.queue"
_RESERVED = {
    "--host": _REACH,
    "--port": _REACH,
    "--uds": _REACH,
    "--api-key": "gateway.auth guards the pool",
    "--headless": _REACH,
    "--grpc": _REACH,
    "--ssl-certfile": _REACH,
    "--ssl-keyfile": _REACH,
    "--config": "give the file's settings as arguments, so that they can be checked",
    "--model": "use models[0].source",
    "--served-model-name": "use models[0].name",
    "--revision": "use models[0].revision",
    "--max-model-len": "use models[0].maxContext",
    "--chat-template": "use models[0].chatTemplate",
    "--kv-transfer-config": "use vllm.transfer",
    "--kv-offloading-size": "it would turn the handoff off; use kvCache.warm.size",
    "--kv-offloading-backend": "use kvCache.warm.size",
    "--scheduling-policy": "it is always priority, which flex requests need",
    "--structured-outputs-config": "tools and schemas need the guidance back end as the gateway sets it",
    "--reasoning-parser": "the gateway learns the format of reasoning from the model's chat template",
    "--max-num-queued-reqs": _QUEUE,
    "--max-num-queued-tokens": _QUEUE,
    "--shutdown-timeout": "use drainTimeout",
    "--disable-log-stats": "it also turns off the metrics that routing and autoscaling read",
}
PARALLEL_SIZES = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--data-parallel-size",
    "--prefill-context-parallel-size",
)
"""A server takes as many devices as their product."""
_READ = (
    "--attention-backend",
    "--attention-config",
    "--block-size",
    "--disable-hybrid-kv-cache-manager",
    "--no-disable-hybrid-kv-cache-manager",
    "--dtype",
    "--enable-expert-parallel",
    "--enforce-eager",
    "--no-enforce-eager",
    "--hf-overrides",
    "--kv-cache-dtype",
    "--kv-events-config",
    "--quantization",
    "--spec-method",
    "--spec-model",
    "--speculative-config",
    *PARALLEL_SIZES,
)
_SHORT = {
    "-ac": "--attention-config",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_COUNTS = ("--block-size", *PARALLEL_SIZES)


def check_arguments(path: FieldPath, args: Sequence[str]) -> None:
    """Refuses arguments that are malformed, or that Tercet must set itself."""
    if args and not _is_option(args[0]):
        raise FieldError((*path, 0), f"{args[0][:80]!r} follows no option", "start with one, as --name=value")
    for index, option, keys, value in _options(args):
        if option == "--" or re.search(r"\s", option):
            fix = "write --name=value, or give the name and the value as two items"
            raise FieldError((*path, index), f"{args[index][:80]!r} is not an option", fix)
        if option in _RESERVED:
            raise FieldError((*path, index), f"{option} cannot be given here", _RESERVED[option])
        is_count = not keys and re.fullmatch("[1-9][0-9]{0,5}", value or "")
        if option.replace("--no-", "--", 1) in _COUNTS and not is_count:
            raise FieldError((*path, index), f"{option} needs a whole number above 0")


def read_arguments(args: Sequence[str]) -> dict[str, Any]:
    """Each option's last value, by its full name. JSON is parsed, and a switch is True or False."""
    values: dict[str, Any] = {}
    dotted: dict[str, Any] = {}  # `--name.key` replaces a value of `--name`, whichever comes first.
    for _, option, path, text in _options(args):
        if path:
            nested = _parse(text or "")
            for key in reversed(path):
                nested = {key: nested}
            dotted = merged(dotted, {option: nested})
        elif text is None:
            values[option.replace("--no-", "--", 1)] = not option.startswith("--no-")
        else:
            values[option] = _parse(text)
    return values | dotted


def option_names(args: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each option's index, and its name without any `.key` or value."""
    return ((index, option) for index, option, _, _ in _options(args))


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merges `over` into `base`, recursively. As in Kubernetes, a null value counts as absent."""
    result = dict(base)
    for key, value in over.items():
        if isinstance(value, dict):
            result[key] = merged(result[key] if isinstance(result.get(key), dict) else {}, value)
        elif value is not None:
            result[key] = value
    return result


def _options(args: Sequence[str]) -> Iterator[tuple[int, str, list[str], str | None]]:
    """Each option's index, its full name, the keys after the name as in `--name.key`, and its value."""
    for index, argument in enumerate(args):
        if _is_option(argument):
            head, equals, value = argument.partition("=")
            name, *path = head.split(".", 8)
            following = next((it for it in args[index + 1 : index + 2] if not _is_option(it)), None)
            yield index, _full_name(name), path, value if equals else following


def _is_option(argument: str) -> bool:
    return re.match("-[-A-Za-z]", argument) is not None


def _full_name(name: str) -> str:
    """vLLM accepts `_` for `-`, and any prefix that matches only one option."""
    name = _SHORT.get(name, name.replace("_", "-"))
    matches = [known for known in (*_RESERVED, *_READ) if known.startswith(name)]
    return matches[0] if len(matches) == 1 else name


def _parse(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
