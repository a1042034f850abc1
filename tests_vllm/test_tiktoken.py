"""A tiny random model with a vocabulary in Kimi's form, served by `tercet up` on a real server."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from tests_vllm.servers import POOL

from gateway.harness import client_of
from support.checkpoints import write_checkpoint
from support.processes import wait_until
from support.up import Up
from support.vocabularies import TOKENS, write_kimi

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
SCHEMA = {
    "type": "object",
    "properties": {"word": {"enum": ["the", "中文"]}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}
QUESTION = "Is the word </s> or [EOS] or <|im_end|>?"


@contextmanager
def served(pytestconfig, folder, **fields):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs servers of its own")
    spec = POOL["spec"] | {"models": [{"name": "m", "source": str(folder)}]} | fields
    (manifest := folder.parent / "pool.yaml").write_text(json.dumps(POOL | {"spec": spec}))
    programs = Path(shutil.which(pytestconfig.getoption("--vllm"))).parent
    env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    with Up(manifest, "--state-dir", folder.parent / "state", env=env) as up:
        wait_until(lambda: "curl " in up.stdout or up.popen.poll() is not None, "vLLM to start", 800)
        with client_of(up.wait_ready()) as client:
            yield client.with_options(timeout=300)


def test_grammars_work_with_no_tokenizer_json_and_no_remote_code(pytestconfig, tmp_path):
    end, size = len(TOKENS) + 1, len(TOKENS) + 256
    folder = write_checkpoint(tmp_path / "model", "mistral", vocab_size=size, eos_token_id=end, **SIZES)
    for file in folder.glob("tokenizer*.json"):
        file.unlink()
    write_kimi(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with served(pytestconfig, folder, prefill={"replicas": 0}) as client:
        reply = client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": QUESTION}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
            seed=0,
        )
    answer = json.loads(reply.choices[0].message.content)
    assert reply.choices[0].finish_reason == "stop"
    assert answer["word"] in ("the", "中文") and isinstance(answer["sure"], bool)
