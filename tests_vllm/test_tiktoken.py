"""A tiny random model with a vocabulary in Kimi's form, served by `tercet up` on a real server."""

import json

from tests_vllm.local_pool import served

from support.checkpoints import write_checkpoint
from support.vocabularies import TOKENS, write_kimi

SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "max_position_embeddings": 2048}
SCHEMA = {
    "type": "object",
    "properties": {"word": {"enum": ["the", "中文"]}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}
QUESTION = "Is the word </s> or [EOS] or <|im_end|>?"


def test_grammars_work_with_no_tokenizer_json_and_no_remote_code(pytestconfig, tmp_path):
    end, size = len(TOKENS) + 1, len(TOKENS) + 256
    folder = write_checkpoint(tmp_path / "model", "mistral", vocab_size=size, eos_token_id=end, **SIZES)
    for file in folder.glob("tokenizer*.json"):
        file.unlink()
    write_kimi(folder)
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    with served(
        pytestconfig, folder.parent, {"name": "m", "source": str(folder)}, prefill={"replicas": 0}
    ) as client:
        reply = client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": QUESTION}],
            response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
            seed=0,
        )
    answer = json.loads(reply.choices[0].message.content)
    assert reply.choices[0].finish_reason == "stop"
    assert answer["word"] in ("the", "中文") and isinstance(answer["sure"], bool)
