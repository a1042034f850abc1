"""A small chat template for each further kind of format. Each has the same turns around its own replies."""

_TURNS = """{% if tools %}<|im_start|>system
{{ tools | tojson }}HINT<|im_end|>{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}
{%- if m.role == 'assistant' %}REPLY{% else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""
_TEXT = "{{ m.content }}"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_RAW_OR_JSON = "{{ v if v is string else v | tojson }}"


def template(reply, hint="", macros=""):
    return macros + _TURNS.replace("REPLY", reply).replace("HINT", hint)


def thought(before, after):
    return f"{{% if m.reasoning_content %}}{before}{{{{ m.reasoning_content }}}}{after}{{% endif %}}"


def calls(each, between="", before="", after=""):
    loop = f"{{% for c in m.tool_calls %}}{each}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"
    return f"{{% if m.tool_calls %}}{before}{loop}{after}{{% endif %}}"


def arguments(each, between=""):
    loop = "{% for k, v in c.function.arguments.items() %}"
    return f"{loop}{each}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


def _unless_empty(text):
    return f"{{% if m.content %}}{text}{{% endif %}}"


def _by_kind(mapping, items, string):
    """A macro that writes nested values."""
    return (
        f"{{% macro nest(v) %}}{{% if v is mapping %}}{mapping}{{% elif v is string %}}{string}"
        f"{{% elif v is iterable %}}{items}{{% else %}}{{{{ v | tojson }}}}{{% endif %}}{{% endmacro %}}"
    )


def unescaped(quote):
    """Python's calls, with strings in quotes and nothing escaped. Its tokens are those of `python`."""
    each = f"{{{{ k }}}}={{% if v is string %}}{quote}{{{{ v }}}}{quote}{{% else %}}{{{{ v }}}}{{% endif %}}"
    return template(calls(f"{_NAME}({arguments(each, ', ')})", ", ", "<|go|>[", "]<|done|>") + _TEXT)


_PARAMETER = "<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
_FUNCTION = f"<function={_NAME}>{{{{ '\\n' }}}}{arguments(_PARAMETER)}</function>"
_TYPED = '<|dsl|>arg name="{{ k }}" text="{{ v is string }}">' + _RAW_OR_JSON + "</<|dsl|>arg>"
_REPR = "{{ k }}={{ ([v] | string)[1:-1] }}"
_CDATA = "<p n=\"{{ k }}\">{{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</p>"
_NESTED = _by_kind(
    "{% for k, it in v.items() %}<|ns|><{{ k }}>{{ nest(it) }}<|ns|></{{ k }}>{% endfor %}",
    "{% for it in v %}<|ns|><item>{{ nest(it) }}<|ns|></item>{% endfor %}",
    "{{ v }}",
)
_BARE = _by_kind(
    "{{ '{' }}{% for k, it in v.items() %}{{ k }}:{{ nest(it) }}{{ ',' if not loop.last }}{% endfor %}}",
    "[{% for it in v %}{{ nest(it) }}{{ ',' if not loop.last }}{% endfor %}]",
    "<|q|>{{ v }}<|q|>",
)
_NEST = "{{ nest(c.function.arguments) }}"
_INDENTED = "{{ c.function.arguments | tojson(indent=1) }}"
_NUMBERED = '{"number": {{ loop.index0 }}, "tool": "' + _NAME + '", "input": ' + _INDENTED + "}"
_NEXT = "<|end|><|start|>assistant"
_HARMONY_TOKENS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>")

# The template, its special tokens, and its added tokens that are not special.
KINDS = {
    "parameters": (
        template(
            thought("<think>\n", "\n</think>\n\n")
            + _TEXT
            + calls(
                f"<tool_call>\n{_FUNCTION}\n</tool_call>",
                "\n",
            )
        ),
        (),
        ("<tool_call>", "</tool_call>", "<think>", "</think>", "<code>"),
    ),
    "typed-tags": (
        template(
            thought("<ponder>", "</ponder>")
            + _TEXT
            + calls(f'<do name="{_NAME}">{arguments(_TYPED)}</do>', "", "<all>", "</all>")
        ),
        ("<|dsl|>", "<ponder>", "</ponder>"),
        (),
    ),
    "nested-tags": (
        template(_TEXT + calls(f"<|ns|><do {_NAME}>{_NEST}<|ns|></do>", "", "<all>"), macros=_NESTED),
        ("<|ns|>",),
        (),
    ),
    "cdata": (template(_TEXT + calls(f'<f n="{_NAME}">{arguments(_CDATA)}</f>', "\n")), (), ()),
    "python": (
        template(calls(f"{_NAME}({arguments(_REPR, ', ')})", ", ", "<|go|>[", "]<|done|>") + _TEXT),
        ("<|go|>", "<|done|>"),
        (),
    ),
    "bare-keys": (
        template(_TEXT + calls(f"<|go|>call:{_NAME}{_NEST}<|done|>"), macros=_BARE),
        ("<|go|>", "<|done|>", "<|q|>"),
        (),
    ),
    "wrapped": (
        template(
            thought("<|plan|>", "<|planned|>")
            + _unless_empty(f"<|say|>{_TEXT}<|said|>")
            + calls(_NUMBERED, ",\n", "<|act|>[", "]<|acted|>")
        ),
        ("<|plan|>", "<|planned|>", "<|say|>", "<|said|>", "<|act|>", "<|acted|>"),
        (),
    ),
    "messages": (
        template(
            thought("to=self<|body|>", "<|next|>")
            + _unless_empty(f"to=user<|body|>{_TEXT}{{{{ '<|next|>' if m.tool_calls }}}}")
            + calls(f"to={_NAME}<|body|>{_NAME}: {_JSON}", "<|next|>")
        ),
        ("<|body|>", "<|next|>"),
        (),
    ),
    "harmony": (
        template(
            thought("<|channel|>analysis<|message|>", _NEXT)
            + _unless_empty(f"<|channel|>final<|message|>{_TEXT}")
            + calls(
                f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}{{# <|call|> #}}", _NEXT
            )
        ),
        _HARMONY_TOKENS,
        (),
    ),
    "stated": (template(_TEXT, hint=" Call them with <|tool_call|> and a list."), ("<|tool_call|>",), ()),
}
