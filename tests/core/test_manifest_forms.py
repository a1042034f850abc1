"""However a manifest is saved, it reads as the clean file does."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tercet_core.manifest import parse_manifest
from tercet_core.resources.documents import read_documents, write_documents

CLEAN = """\
apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata:
  name: demo
spec:
  models:
    - name: smol
      source: /models/café
      chatTemplate: |
        {{ messages }}
        end
"""
GATEWAY_API_POOL = "apiVersion: inference.networking.k8s.io/v1\nkind: InferencePool\nspec: {selector: {}}\n"
SECRET = "apiVersion: v1\nkind: Secret\ndata: {key: !!binary aGk=, key: twice}\n"


def exported():
    pool = yaml.safe_load(CLEAN)
    pool["metadata"] |= {
        "creationTimestamp": "2026-01-02T03:04:05Z",
        "generation": 3,
        "managedFields": [{"manager": "kubectl", "fieldsV1": {"f:spec": {".": {}}}}],
        "resourceVersion": "812",
        "uid": "0b5c6a52-6d5e-4a41-9a53-1d6a1c1f0c11",
    }
    pool["spec"]["engine"] = "tercet"
    return pool | {"status": {"conditions": [{"type": "Ready"}], "fromALaterVersion": 1}}


FORMS = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 from PowerShell": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-le"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "files with BOMs, joined": (SECRET + "---\n").encode("utf-8-sig") + CLEAN.encode("utf-8-sig"),
    "empty documents": f"---\n# nothing\n---\n{CLEAN}---\n...\n".encode(),
    "other kinds": f"{SECRET}---\n{CLEAN}---\n{GATEWAY_API_POOL}".encode(),
    "empty sections": f"{CLEAN}  prefill:\n  decode: {{kvCache: {{hot: }}}}\n  env:\nstatus:\n".encode(),
    "an empty label": CLEAN.replace("name: demo", "name: demo\n  labels: {team: }").encode(),
    "empty braces": f"{CLEAN}  gateway: {{}}\n  env: []\n".encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    "kubectl get": yaml.safe_dump(exported()).encode(),
    "kubectl get, a list": yaml.safe_dump(
        {"apiVersion": "v1", "kind": "List", "items": [exported()]}
    ).encode(),
}


def read(data):
    return parse_manifest(data, "pool.yaml")


@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_as_the_clean_file(form):
    (pool,) = read(FORMS[form]).pools
    assert pool.spec.models[0].source == "/models/café"
    assert [pool] == read(CLEAN.encode()).pools


def test_anchors_and_merge_keys_share_settings():
    text = CLEAN + "  prefill: &worker {threads: 2, replicas: 3}\n  decode: {replicas: 5, <<: *worker}\n"
    decode = read(text.encode()).pools[0].spec.decode
    assert (decode.threads, decode.replicas) == (2, 5)


def test_a_class_in_the_file_overrides_the_built_in_one():
    cpu = "apiVersion: tercet.dev/v1alpha1\nkind: AcceleratorClass\nmetadata: {name: cpu}\n"
    manifest = read(f"{CLEAN}---\n{cpu}spec: {{scheduling: {{nodeSelector: {{a: b}}}}}}".encode())
    assert manifest.accelerators["cpu"].spec.scheduling.node_selector == {"a": "b"}


def test_json_may_escape_any_character():
    pool = yaml.safe_load(CLEAN)
    pool["spec"]["models"][0]["chatTemplate"] = "🦙 é \\ud83e\\udd99"
    assert read(json.dumps(pool).encode()).pools[0].spec.models[0].chat_template == "🦙 é \\ud83e\\udd99"


@pytest.mark.parametrize(
    ("word", "value"),
    [("y", True), ("off", False), ("1e3", 1000), ("010", 8), ("2024-08-01", "2024-08-01"), ("1:30", "1:30")],
)
def test_unquoted_words_mean_what_they_do_to_kubectl(word, value):
    assert read_documents(f"key: {word}".encode())[0].value() == {"key": value}


TEXT = st.text(max_size=12) | st.sampled_from(["y", "No", "1e5", "0o7", "~", "<<", "2024-08-01", "1_000"])
VALUES = st.recursive(
    TEXT | st.integers(-(2**63), 2**63) | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(VALUES)
def test_what_is_written_reads_back_the_same(value):
    assert read_documents(write_documents([{"key": value}]).encode())[0].value() == {"key": value}
