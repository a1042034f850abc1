"""The lexeme of a string in plain quotes, which may hold escapes, line breaks and bare quotes.

`read_quoted` decodes the escapes, but a schema's conditions are matched against the text as it is written.
So a string with conditions may have only those escapes that leave them true.
"""

from collections.abc import Callable, Sequence

from tercet_gateway.text.grammar.dialects import Json
from tercet_gateway.text.grammar.lark import string
from tercet_gateway.text.grammar.notation import in_class

_NO_ESCAPES = r"([^\\]|\\[^\\\x22'nrtuxU])*"
"""Its backslashes stay as they are, such as that of `\\d`."""
_ONE_CHARACTER = r"([^\\]|\\[^uxU])"
"""Is at least one character when it is decoded."""
_ESCAPES = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def quoted_string(
    quote: str,
    followers: Sequence[str],
    parts: Sequence[Json],
    conditions: Sequence[str],
    is_satisfiable: Callable[[Sequence[Json]], bool],
) -> str:
    """The text and the closing quote, or nothing if no string that fits `parts` can be written so.

    A bare quote before one of `followers` ends the string. `conditions` are the parts' `text_conditions`.
    """
    mark, ends = in_class(quote), in_class(followers)
    regexes = [rf"([^\\{mark}]|{mark}*\\(?s:.)|{mark}+[^\\{mark}{ends}])*{mark}*"]
    is_possible = True
    if any("enum" in it or "pattern" in it for it in parts):
        regexes.append(_NO_ESCAPES)
        is_possible = is_satisfiable([*parts, *({"pattern": f"^{it}$"} for it in regexes)])
    elif (least := max((it.get("minLength", 0) for it in parts), default=0)) > 1:
        regexes.append(f"{_ONE_CHARACTER}{{{least}}}(?s:.*)")
    options = [f"({' & '.join([*(f'/{it}/' for it in regexes), *conditions])})"] if is_possible else []
    escapes = str.maketrans(_ESCAPES | {quote: f"\\{quote}"})
    is_plain_enum = sum(map(len, parts)) == 1  # Checking each of a long list would be slow.
    for text in (it for part in parts for it in part.get("enum", ()) if isinstance(it, str)):
        escaped = text.translate(escapes)
        if escaped != text and (is_plain_enum or is_satisfiable([*parts, {"enum": [text]}])):
            options.append(string(escaped))
    return f"({' | '.join(options)}) {string(quote)}" if options else ""
