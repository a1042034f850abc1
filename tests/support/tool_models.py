"""Text files in the manner of each family that calls tools: its tags, and a template of its form."""

import json

from tokenizers import AddedToken, Tokenizer

from gateway.harness import write_sentencepiece_model
from support.checkpoints import CHAT_TEMPLATE, write_tokenizer
from support.template_kinds import KINDS

HERMES = """{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == 'tool' %}
{{ '<|im_start|>user\\n' if loop.previtem.role != 'tool' else '\\n' }}<tool_response>
{{ m.content }}
</tool_response>{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' -}}
{% else %}
<|im_start|>{{ m.role }}
{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content and THINKS }}{{ m.content -}}
{% for c in m.tool_calls %}
{{ '\\n' if m.content or not loop.first }}<tool_call>
{{ c.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endif %}
{% endfor %}
<|im_start|>assistant
{{ START }}"""
LLAMA = """{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>{% endif %}
{% for m in messages %}
<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if 'tool_calls' in m %}
{{ raise_exception('one call at a time') if m.tool_calls | length != 1 -}}
{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant
{{ '' }}"""
MISTRAL = """<s>{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{% for m in messages if m.role != 'system' %}
{% if m.tool_calls %}
CALLS</s>{% elif m.role == 'tool' %}
{{ raise_exception('nine characters') if m.tool_call_id | length != 9 -}}
[TOOL_RESULTS] {{ m.content }}[/TOOL_RESULTS]{% elif m.role == 'assistant' %} {{ m.content }}</s>
{%- else %}[INST] {{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' -}}
{{ m.content }}[/INST]{% endif %}
{% endfor %}"""
_EACH = "{%% for c in m.tool_calls %%}%s{%% endfor %%}"
_LIST = "[" + _EACH % "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}" + "]"
_ARGS = _EACH % "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
_QWEN_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_MISTRAL_TOKENS = ("[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]")
_PLAIN_HERMES = HERMES.replace("'<think>' + m.reasoning_content + '</think>'", "''").replace("START", "''")
_THINKER = HERMES.replace("THINKS", "true")

# The template, its special tokens, and its added tokens that are not special.
FAMILIES = {
    "built-in": (CHAT_TEMPLATE, (), ()),
    "hermes": (_PLAIN_HERMES, (), ()),
    "qwen2": (_PLAIN_HERMES, (), _QWEN_TAGS),
    "qwen3": (_THINKER.replace("START", "''"), (), (*_QWEN_TAGS, "<think>", "</think>")),
    "opens-thought": (_THINKER.replace("START", "'<think>\\n'"), ("<think>", "</think>"), ()),
    "spells-thought": (_THINKER.replace("START", "''"), (), ()),
    "llama": (LLAMA, ("<|python_tag|>",), ()),
    "mistral": (MISTRAL.replace("CALLS</s>", f"[TOOL_CALLS] {_LIST}</s>"), _MISTRAL_TOKENS, ()),
    "mistral-nemo": (MISTRAL.replace("CALLS</s>", f"[TOOL_CALLS]{_LIST}</s>"), _MISTRAL_TOKENS, ()),
    "mistral-args": (MISTRAL.replace("CALLS</s>", f"{_ARGS}</s>"), _MISTRAL_TOKENS, ()),
}
ALL_FAMILIES = FAMILIES | KINDS


def write_family(folder, family):
    template, special, added = ALL_FAMILIES[family]
    if family.startswith("mistral"):
        write_sentencepiece_model(folder)
    else:
        write_tokenizer(folder, 300)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    config = {"vocab_size": 320, "max_position_embeddings": 4096, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
