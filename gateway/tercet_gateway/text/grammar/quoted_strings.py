"""The lexeme of a string in plain quotes, which may hold escapes, line breaks and bare quotes.

`read_quoted` decodes the escapes, but a schema's conditions are matched against the text as it is written.
So a string with conditions may have only those escapes that leave them true.
"""

from collections.abc import Iterator, Sequence

from tercet_gateway.text.grammar.dialects import Json
from tercet_gateway.text.grammar.lark import escape_for_class, string
from tercet_gateway.text.grammar.schema_reader import SchemaReader

_NO_ESCAPES = r"([^\\]|\\[^\\\x22'nrtuxU])*"
"""Text that decoding leaves as it is. It may have backslashes, such as that of `\\d`."""
_ONE_CHARACTER = r"([^\\]|\\[^uxU])"
"""Text that decodes to at least one character, for counting towards `minLength`."""
_ESCAPES = {"\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}


def quoted_string(
    quote: str,
    followers: Sequence[str],
    parts: Sequence[Json],
    conditions: Sequence[str],
    reader: SchemaReader,
) -> str:
    """The text and the closing quote, or nothing if no string that fits `parts` can be written so.

    A bare quote before one of `followers` ends the string. `conditions` are the parts' `text_conditions`.
    """
    regexes = _text_regexes(quote, followers, parts, reader)
    options = [f"({' & '.join([*(f'/{it}/' for it in regexes), *conditions])})"] if regexes else []
    options += map(string, _escaped_enum(quote, parts, reader))
    return f"({' | '.join(options)}) {string(quote)}" if options else ""


def _text_regexes(
    quote: str, followers: Sequence[str], parts: Sequence[Json], reader: SchemaReader
) -> list[str]:
    """What the written text must match beside the conditions. Empty if no text could match them all."""
    mark, ends = escape_for_class(quote), escape_for_class(followers)
    text = rf"([^\\{mark}]|{mark}*\\(?s:.)|{mark}+[^\\{mark}{ends}])*{mark}*"
    if any("enum" in it or "pattern" in it for it in parts):
        regexes = [text, _NO_ESCAPES]
        return (
            regexes if reader.allows_a_string([*parts, *({"pattern": f"^{it}$"} for it in regexes)]) else []
        )
    least = max((it.get("minLength", 0) for it in parts), default=0)
    return [text, f"{_ONE_CHARACTER}{{{least}}}(?s:.*)"] if least > 1 else [text]


def _escaped_enum(quote: str, parts: Sequence[Json], reader: SchemaReader) -> Iterator[str]:
    """The spelling with escapes of each `enum` string that has one, and that fits the other keywords."""
    escapes = str.maketrans(_ESCAPES | {quote: f"\\{quote}"})
    is_only_keyword = sum(map(len, parts)) == 1  # Then all fit, and checking a long list would be slow.
    for text in (it for part in parts for it in part.get("enum", ()) if isinstance(it, str)):
        escaped = text.translate(escapes)
        if escaped != text and (is_only_keyword or reader.allows_a_string([*parts, {"enum": [text]}])):
            yield escaped
