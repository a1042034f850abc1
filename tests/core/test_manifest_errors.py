"""An error names the file, the line, the field and the fix, and nothing in a file causes a traceback."""

from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_manifest
from tercet_core.resources.documents import MAX_BYTES
from tercet_core.resources.field_errors import MAX_SHOWN

POOL = """\
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata: {name: demo}
spec:
  models:
    - {name: smol, source: owner/model}
"""
EXAMPLE = (Path(__file__).parents[2] / "deploy/examples/own-hardware.yaml").read_bytes()


def errors(text):
    with pytest.raises(ManifestError) as caught:
        parse_manifest(text if isinstance(text, bytes) else text.encode(), "pool.yaml")
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    ("line", "field", "fix"),
    [
        ("decode: {replica: 2}", "decode.replica", "did you mean replicas?"),
        ("decode: {replica: }", "decode.replica", "did you mean replicas?"),
        ("decode: {kv_cache: {}}", "decode.kv_cache", "did you mean kvCache?"),
        ("threads: 2", "threads", "belongs under spec.prefill or spec.decode"),
        ("zzz: 1", "zzz", "the fields here are models"),
        ("decode: {replicas: '2'}", "decode.replicas", "remove the quotes"),
        ("decode: {replicas: 0}", "decode.replicas", "use 1 or more"),
        ("decode: {threads: true}", "decode.threads", "must be a whole number"),
        ("decode: [a]", "decode", "must be a section"),
        ("decode: {accelerator: tpu}", "decode.accelerator", "define it, or use cpu"),
        ("decode: {kvCache: {hot: {size: 512m}}}", "decode.kvCache.hot.size", "like 512Mi"),
        ("decode: {resources: {limits: {cpu: 0.5}}}", "decode.resources.limits.cpu", 'write "0.5"'),
        ("engine: other", "engine", "use 'tercet'"),
        ("env: [{name: A, value: 1}]", "env[0].value", "put it in quotes"),
        ("env: [{name: A}, {name: A}]", "env", "rename or remove one"),
        ("modelCache: {claim: x}", "modelCache.claim", "did you mean claimName?"),
        ("gateway: {auth: {mode: none, secretName: keys}}", "gateway.auth", "remove one of them"),
    ],
)
def test_an_error_is_one_line_with_its_place_and_fix(line, field, fix):
    (error,) = errors(f"{POOL}  {line}\n")
    assert error.startswith(f"pool.yaml:7: spec.{field}: ")
    assert fix in error


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# a comment\n",
        "words",
        "[1, 2]",
        "apiVersion: v1\nkind: ConfigMap\n",
        POOL.replace("tercet.dev/v1alpha1", "inference.networking.k8s.io/v1"),
        POOL.replace("v1alpha1", "v1"),
        POOL.replace("apiVersion", "apiversion"),
    ],
)
def test_a_file_with_no_pool_of_ours_names_the_api_version(text):
    (error,) = errors(text)
    assert error.startswith("pool.yaml")
    assert "tercet.dev/v1alpha1" in error


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (POOL + "\tdecode: {}\n", "pool.yaml:7: is not valid YAML"),
        (POOL + "  models: []\n", "pool.yaml:7: 'models' is already set on line 5"),
        (POOL + POOL, "put --- between two objects"),
        (POOL + "---\n" + POOL, "on line 1 has this name too"),
        (POOL + "  engine: !!python/name:os.getcwd x\n", "pool.yaml:7: cannot read"),
        (POOL + "  engine: {{ .Values.engine }}\n", "quote a value that starts with {{"),
        (POOL + "  decode: &a {podTemplate: *a}\n", "inside its own anchor"),
        (POOL.encode() + "# café\n".encode("cp1252"), "save it as UTF-8"),
        (POOL.replace("kind:", "kind:\u00a0").replace("\u00a0 ", "\u00a0"), "no-break space"),
        (b"\x1f\x8b\x08\x00", "save it as UTF-8"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_read_says_why(text, words):
    (error,) = errors(text)
    assert words in error


def test_one_run_shows_every_error_up_to_a_limit():
    assert [line.split(":")[1] for line in errors(POOL + "  zzz: 1\n  decode: {threads: 0}\n")] == [
        "7",
        "8",
    ]
    assert len(errors(POOL + "".join(f"  field{n}: 1\n" for n in range(500)))) == MAX_SHOWN


def test_files_past_the_limits_are_refused():
    doubling = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
    assert "aliases expand" in errors(doubling)[0]
    assert "levels deep" in errors("[" * 100_000)[0]
    assert "larger than 2 MiB" in errors(POOL + "#" * MAX_BYTES)[0]


PIECES = [
    b"",
    b"\n",
    b"  ",
    b"- ",
    b": ",
    b"[",
    b"{",
    b"&a ",
    b"*a",
    b"<<: ",
    b"? ",
    b"!!int ",
    b"1e999",
    b"\xff",
]


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.lists(st.tuples(st.integers(0, len(EXAMPLE)), st.integers(0, 30), st.sampled_from(PIECES)), max_size=3)
)
def test_a_damaged_file_is_read_or_refused_with_a_message(edits):
    data = EXAMPLE
    for start, length, piece in edits:
        data = data[:start] + piece + data[start + length :]
    with suppress(ManifestError):
        assert parse_manifest(data, "pool.yaml").pools
