"""A chat template that could answer no request is an error in the manifest."""

import json

import pytest

from tercet.common.manifests import load_manifest
from tercet_core.errors import ManifestError

POOL = """apiVersion: tercet.dev/v1alpha1
kind: InferencePool
metadata: {name: test}
spec:
  models:
    - {name: first, source: owner/name}
    - name: second
      source: owner/name
      chatTemplate: %s
"""


def load(folder, template):
    file = folder / "pool.yaml"
    file.write_text(POOL % json.dumps(template))
    return load_manifest(file)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("\n{% for m in messages %}", "mistake on line 2"),
        ("{{ messages | nonsense }}", "nonsense"),
        ("{{ messages }}{% break %}", "outside loop"),
        ("{{ " + "(" * 5000 + "messages" + ")" * 5000 + " }}", "cannot be compiled"),
        ("./template.jinja", "not a name or a path"),
        ("chatml", "not a name or a path"),
    ],
    ids=range(6),
)
def test_the_file_and_the_field_are_named(tmp_path, template, words):
    with pytest.raises(ManifestError, match=rf"pool.yaml:9: spec.models\[1\].chatTemplate: .*{words}"):
        load(tmp_path, template)


def test_what_transformers_adds_to_jinja_passes(tmp_path):
    template = (
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    )
    assert load(tmp_path, template).pools[0].spec.models[1].chat_template == template
