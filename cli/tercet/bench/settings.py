"""Checks the command's arguments and fills in their defaults, before anything is sent."""

import json
import math
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from tercet.bench.client import BenchTarget
from tercet.common.arguments import Arguments, LatencySlo, UsageError, parse_number, parse_seconds, read_slo

MAX_USERS = 10_000
_DEFAULT_LENGTHS = {"prompt_tokens": 256, "output_tokens": 64, "tool_tokens": 64}
_TEMPLATE_TOKENS_PER_TURN = 12
_OPENAI = "https://api.openai.com"
_OWN_FIELDS = ("model", "prompt", "messages", "stream", "max_tokens", "max_completion_tokens", "n")

LoadPattern = Literal["concurrency", "poisson", "agents", "trace"]
_OPTIONS: dict[LoadPattern, set[str]] = {
    "concurrency": {"concurrency", "requests", "prompt_tokens", "output_tokens"},
    "poisson": {"rate", "goodput", "requests", "prompt_tokens", "output_tokens"},
    "agents": {"agents", "turns", "pause", "tool_tokens", "prompt_tokens", "output_tokens"},
    "trace": {"trace", "rate", "speed", "goodput", "requests", "length_scale", "time_unit", "block_tokens"},
}
_CHOOSERS = ("trace", "agents", "rate", "goodput", "concurrency")
"""The first of these options that is given chooses the first load pattern that takes it."""


@dataclass(frozen=True)
class BenchSettings:
    """The checked arguments. They are saved in the JSON, so they must hold no API key.

    A 0 or None means that a field does not apply, or is not yet known.
    """

    load: LoadPattern
    levels: tuple[float, ...]
    unit: str
    """What the levels count: users, agents, requests/s, or a trace's speed."""
    slo: LatencySlo
    seed: int
    rounds: int
    timeout: float
    body: dict[str, Any]
    goodput_trials: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    tool_tokens: int = 0
    turns: int = 0
    pause: float = 0.0
    trace: str | None = None
    length_scale: float | None = None
    context: int | None = None


def read_settings(arguments: Arguments) -> BenchSettings:
    given = {name: value for name, value in arguments.items() if value is not None and value is not False}
    load = _load(given)
    levels, unit = _levels(load, given)
    goodput, agents = "goodput" in given, load == "agents"
    if goodput and len(levels) > 1:
        raise UsageError("with --goodput, give one rate or speed: the one to start from")
    if load == "concurrency" and given.get("requests", math.inf) < max(levels):
        raise UsageError(f"--requests {given['requests']} cannot keep {max(levels):g} users busy")
    scale = _number("length_scale", given["length_scale"]) if "length_scale" in given else None
    return BenchSettings(
        load=load,
        levels=levels,
        unit=unit,
        slo=read_slo(given),
        seed=given.get("seed", secrets.randbelow(10**12)),
        rounds=given.get("rounds", 1 if goodput or len(given["urls"]) == 1 else 2),
        timeout=parse_seconds("--timeout", given["timeout"]),
        body=_body(given.get("body", "{}")),
        goodput_trials=given.get("trials", 8) if goodput else 0,
        requests=given.get("requests", 100 if goodput or load == "poisson" else 0),
        turns=given.get("turns", 4) if agents else 0,
        pause=parse_seconds("--pause", given.get("pause", "1s"), may_be_zero=True) if agents else 0.0,
        trace=str(given["trace"]) if load == "trace" else None,
        length_scale=scale,
        context=given.get("context"),
        **{name: given.get(name, 0) for name in _DEFAULT_LENGTHS},
    )


def with_lengths(settings: BenchSettings, room: int | None) -> BenchSettings:
    """Fills in the lengths that were not given, halving them until a request fits in `room` tokens."""
    unset = [n for n in _DEFAULT_LENGTHS if n in _OPTIONS[settings.load] and not getattr(settings, n)]
    for divisor in (1, 2, 4, 8, 16):
        lengths: dict[str, Any] = {name: _DEFAULT_LENGTHS[name] // divisor for name in unset}
        filled = replace(settings, **lengths)
        each_turn = filled.tool_tokens + filled.output_tokens + _TEMPLATE_TOKENS_PER_TURN
        needed = filled.prompt_tokens + filled.output_tokens + max(filled.turns - 1, 0) * each_turn
        if room is None or needed <= room:
            return filled
    what = "an agent's last turn" if settings.turns else "a request"
    raise UsageError(f"{what} needs {needed:,} tokens, but the context has room for {room:,}; ask for fewer")


def read_servers(arguments: Arguments, settings: BenchSettings, env: Mapping[str, str]) -> list[BenchTarget]:
    count = len(arguments["urls"])
    models = _for_each("model", arguments["model"] or [""], count)
    addresses = [_address(text) for text in arguments["urls"]]
    keys = arguments["api_key"] or [_key_meant_for(url, env) for _, url in addresses]
    keys = [key.strip() for key in _for_each("api_key", keys, count)]
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise UsageError("the API key has a character that cannot go in a header")
    headers = dict(map(_header, arguments.get("header") or ()))
    servers = [
        BenchTarget(url, model, name, settings.context, key or None, headers, fields=settings.body)
        for (name, url), model, key in zip(addresses, models, keys, strict=True)
    ]
    if len({(server.base, server.model) for server in servers}) < count:
        raise UsageError("a server is named twice, and would answer the second from its cache")
    names = [server.name for server in servers]
    return [
        replace(s, name=f"{s.name} #{i}") if names.count(s.name) > 1 else s for i, s in enumerate(servers, 1)
    ]


def _load(given: Arguments) -> LoadPattern:
    chooser = next((name for name in _CHOOSERS if name in given), "concurrency")
    load = next(load for load, options in _OPTIONS.items() if chooser in options)
    for name in given:
        if name not in _OPTIONS[load] and any(name in options for options in _OPTIONS.values()):
            if chooser in given:
                raise UsageError(f"{_flag(name)} does not go with {_flag(chooser)}")
            raise UsageError(f"{_flag(name)} needs {'--agents' if name in _OPTIONS['agents'] else '--trace'}")
    for one, other in (("rate", "speed"), ("rounds", "goodput")):
        if one in given and other in given:
            raise UsageError(f"{_flag(one)} does not go with {_flag(other)}")
    if "trials" in given and "goodput" not in given:
        raise UsageError("--trials needs --goodput")
    return load


def _levels(load: LoadPattern, given: Arguments) -> tuple[tuple[float, ...], str]:
    if load == "concurrency":
        name, default, unit = "concurrency", "1,4,16", "users"
    elif load == "agents":
        name, default, unit = "agents", "", "agents"
    elif "rate" in given or ("goodput" in given and "speed" not in given):
        name, default, unit = "rate", "1", "requests/s"
    else:
        name, default, unit = "speed", "1", "speed"
    levels = sorted({_number(name, part) for part in given.get(name, default).strip(", ").split(",")})
    if unit in ("users", "agents") and not all(level.is_integer() and level <= MAX_USERS for level in levels):
        raise UsageError(f"{_flag(name)} takes whole numbers up to {MAX_USERS:,}, like 1,4,16")
    return tuple(levels), unit


def _number(name: str, text: str) -> float:
    return parse_number(_flag(name), text, most=10**6)


def _body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
        json.dumps(body, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UsageError('--body must be a JSON object, like {"temperature": 0.7}')
    if own := [name for name in _OWN_FIELDS if name in body]:
        raise UsageError(f"--body cannot set {own[0]}, which the benchmark decides")
    return body


def _header(text: str) -> tuple[str, str]:
    """Parses `--header`. The error does not repeat the text, since it may hold a secret."""
    if found := re.fullmatch(r"([-\w]+):\s*([!-~][ -~]*)", text.strip(), re.ASCII):
        return found[1].title(), found[2]
    raise UsageError("--header takes a name, a colon and a value in printable ASCII, like X-Tenant:research")


def _for_each(name: str, values: list[str], count: int) -> list[str]:
    if len(values) not in (1, count):
        raise UsageError(f"give {_flag(name)} once, or once for each URL")
    return values if len(values) == count else values * count


def _address(text: str) -> tuple[str, str]:
    """Splits `NAME=URL`, and removes an endpoint path from the URL. The name defaults to the address."""
    labelled = re.fullmatch(r"(.+?)=(https?://.*)", text) or re.fullmatch(r"([^=/?@]+)=(.*)", text)
    name, url = labelled.groups() if labelled and "://" not in labelled[1] else ("", text)
    if re.search("[@?#]", url):  # Not repeated, since it may hold a secret.
        raise UsageError("a URL cannot have a password or a query; give a key with --api-key")
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        valid = parts.scheme in ("http", "https") and parts.port != 0 and host
    except ValueError:
        valid = False
    if not valid or " " in url or not url.isprintable():
        raise UsageError(f"{text!r} is not a URL like http://127.0.0.1:8000")
    url = re.sub(r"(/chat/completions|/completions|(?<=/v1)/models)?/*$", "", url, count=1)
    return name or url.partition("://")[2].removesuffix("/v1"), url


def _key_meant_for(url: str, env: Mapping[str, str]) -> str:
    """OPENAI_API_KEY goes only where OpenAI's own client would send it."""
    with suppress(ValueError):
        if _origin(url) == _origin(env.get("OPENAI_BASE_URL") or _OPENAI):
            return env.get("OPENAI_API_KEY", "")
    return ""


def _origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
