"""Sections `spec.tools`, for the tests of the models and, in e2e/, of the API server's own rules."""

PYTHON = {"builtin": ["python"]}
WIKI = {"name": "wiki", "url": "http://wiki.invalid/mcp"}
FILES = {"name": "files", "command": ["serve"]}


def secret(name="wiki", key="token"):
    return {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def _server(fields):
    return {"mcpServers": [fields]}


def _header(**fields):
    return _server(WIKI | {"headers": [{"name": "A", **fields}]})


ACCEPTED = [
    PYTHON | {"sandbox": {}, "autoscale": {"max": 2}},
    PYTHON | {"sandbox": {"memory": "32Mi", "output": 1024, "disk": "1Mi"}},
    PYTHON | {"sandbox": {"memory": "1Ti", "output": "1024Ki", "disk": "0.5G"}},
    _header(value=""),
    _header(prefix="Bearer ", **secret()),
    _server(WIKI | {"url": "https://[fd00::1]:8443/mcp?team=a"}),
    _server(FILES | {"env": [{"name": "A", **secret()}, {"name": "B", "value": "two\nlines"}]}),
    _server(FILES | {"paths": [{"path": "/data/", "writable": True}, {"path": "/etc/tercet-like"}]}),
    _server(FILES | {"confinement": "preferred", "maxTenants": 1}),
    _server(WIKI | {"shared": True}),
]
REFUSED = [
    ({}, "offers no tool"),
    ({"builtin": [], "mcpServers": []}, "offers no tool"),
    ({"builtin": ["bash"]}, "'python'"),
    ({"builtin": ["python", "python"]}, "at most 1"),
    (PYTHON | {"replicas": 1, "autoscale": {"max": 2}}, "not both"),
    (PYTHON | {"autoscale": {"min": 0, "max": 2}}, "set autoscale.min to 1"),
    (PYTHON | {"concurrency": 0}, "too small"),
    (PYTHON | {"maxCalls": 0}, "too small"),
    (PYTHON | {"loopTimeout": "0s"}, "above 0"),
    (PYTHON | {"sandbox": {"memory": 512}}, "memory must be from 32Mi"),
    (PYTHON | {"sandbox": {"output": "1025Ki"}}, "output must be from 1Ki to 1Mi"),
    (PYTHON | {"sandbox": {"disk": "2Ti"}}, "disk must be from"),
    (_server(WIKI) | {"sandbox": {"timeout": "1s"}}, "sandbox has no use"),
    ({"mcpServers": [WIKI, WIKI]}, "more than once"),
    (_server({"name": "wiki"}), "exactly one of url and command"),
    (_server(FILES | WIKI), "exactly one of url and command"),
    (_server(WIKI | {"name": "python"}), "rename this server"),
    (_server(WIKI | {"url": "wiki.invalid/mcp"}), "write it like http://"),
    (_server(WIKI | {"url": "http://me:word@wiki.invalid/mcp"}), "credentials in headers"),
    (_server(WIKI | {"env": []}), "env goes with command"),
    (_server(FILES | {"headers": []}), "headers go with url"),
    (_server(FILES | {"command": [""]}), "must name a program"),
    (_server(FILES | {"env": [{"name": "A"}]}), "exactly one of value and valueFrom"),
    (_header(value="a", **secret()), "exactly one of value and valueFrom"),
    (_header(value="a", prefix="b"), "prefix goes with valueFrom"),
    (_header(value="a\r\nB: b"), "on one line"),
    (_server(WIKI | {"paths": []}), "go with command"),
    (_server(WIKI | {"confinement": "none"}), "go with command"),
    (_server(WIKI | {"shared": True, "maxTenants": 2}), "no use with shared"),
    (_server(FILES | {"maxTenants": 0}), "too small"),
    (_server(FILES | {"paths": [{"path": "data"}]}), "absolute path"),
    *(
        (_server(FILES | {"paths": [{"path": path}]}), "would expose")
        for path in ("/", "/etc/", "/etc/tercet/members", "/proc/1", "/var/run", "/run/secrets/a")
    ),
]
"""Each with words of the models' message."""
