"""Turns a grammar in Lark's syntax into one regular expression.

A custom tool's input is a JSON string within a call. llguidance can hold such a string to a `pattern`,
escapes included, but not to a grammar. A grammar without recursion can be expanded into a pattern.
"""

import json
import re
from collections.abc import Iterator

MAX_PATTERN_CHARACTERS = 1 << 17
_MAX_NESTING = 50

_STRING = r'"(?:\\.|[^"\\\n])*"'
_TOKEN = re.compile(
    rf"""(?P<blank>(?:[ \t\r]|(?://|\#)[^\n]*)+)
    |(?P<end>\n)
    |(?P<range>(?P<low>{_STRING})[ ]*\.\.[ ]*(?P<high>{_STRING}))
    |(?P<string>(?P<text>{_STRING})(?P<any_case>i\b)?)
    |(?P<regex>/(?P<body>(?:\\.|[^/\\\n])+)/(?P<flags>[imsux]*))
    |(?P<alias>->[ ]*\w+)
    |(?P<name>\w+)
    |(?P<count>~[ ]*\d+(?:[ ]*\.\.[ ]*\d+)?|\{{\d*,?[ ]*\d*\}})
    |(?P<directive>%\w+)
    |(?P<sign>.)""",
    re.VERBOSE,
)
_SIGNS = {"(": "(?:", "[": "(?:", "]": ")?", **{sign: sign for sign in ")|?*+"}}
_COMMON_GRAMMAR = r"""
DIGIT: "0".."9"
HEXDIGIT: DIGIT | /[a-f]/i
INT: DIGIT+
DECIMAL: INT "." DIGIT* | "." INT
_EXP: "e"i SIGNED_INT
FLOAT: DECIMAL [_EXP] | INT _EXP
NUMBER: INT | FLOAT
SIGNED_INT: /[-+]?/ INT
SIGNED_FLOAT: /[-+]?/ FLOAT
SIGNED_NUMBER: /[-+]?/ NUMBER
ESCAPED_STRING: /"(\\.|[^"\\\n])*"/
LCASE_LETTER: "a".."z"
UCASE_LETTER: "A".."Z"
LETTER: LCASE_LETTER | UCASE_LETTER
WORD: LETTER+
CNAME: (LETTER | "_") (LETTER | DIGIT | "_")*
CR: "\r"
LF: "\n"
NEWLINE: ([CR] LF)+
WS_INLINE: (" " | "\t")+
WS: (WS_INLINE | CR | LF | "\f")+
SH_COMMENT: "#" /.*/
SQL_COMMENT: "--" /.*/
CPP_COMMENT: "//" /.*/
C_COMMENT: "/*" /(\**[^*\/]|\/)*\*+/ "/"
"""
"""The terminals that `%import common` can name."""

_Tokens = list[re.Match[str]]


def lark_to_regex(grammar: str) -> str:
    """The regular expression for the rule `start`. Raises ValueError, with the reason."""
    return _LarkGrammar(grammar).start()


class _LarkGrammar:
    """A grammar's definitions, each of which is translated when it is first used."""

    def __init__(self, source: str) -> None:
        self._definitions: dict[str, _Tokens] = {}
        self._patterns: dict[str, str] = {}
        self._ignored: list[_Tokens] = []
        self._ignorable = ""
        """What may stand between the terminals of a rule."""
        for statement in _statements(source):
            self._read(statement)

    def start(self) -> str:
        if self._ignored:
            self._ignorable = f"(?:{_joined((self._translate(it, ()) for it in self._ignored), '|')})*"
        return self.pattern("start", ()) + self._ignorable

    def pattern(self, name: str, within: tuple[str, ...]) -> str:
        if name not in self._patterns:
            if name in within:
                raise ValueError(f"{name} refers to itself; write a repetition with * or + instead")
            if name not in self._definitions:
                raise ValueError(f"{name[:80]} is not defined")
            if len(within) > _MAX_NESTING:
                raise ValueError(f"its rules are nested over {_MAX_NESTING} deep")
            self._patterns[name] = self._translate(self._definitions[name], (*within, name))
        return self._patterns[name]

    def _read(self, tokens: _Tokens) -> None:
        match [token[0] for token in tokens]:
            case ["%ignore", _, *_]:
                self._ignored.append(tokens[1:])
            case ["%import", "common", ".", name, alias] if alias.startswith("->"):
                self._patterns[alias[2:].strip()] = _COMMON.pattern(name, ())
            case ["%import", "common", "." | "(", *names]:
                self._patterns |= {it: _COMMON.pattern(it, ()) for it in names if it not in (",", ")")}
            case [name, ":", *_] | ["?" | "!", name, ":", *_] if name not in self._definitions:
                self._definitions[name] = tokens[2 if tokens[0][0] == name else 3 :]
            case words:
                raise ValueError(f"this cannot be read: {' '.join(words)[:80]}")

    def _translate(self, tokens: _Tokens, within: tuple[str, ...]) -> str:
        depth = 0
        for token in tokens:
            depth += (token[0] in ("(", "[")) - (token[0] in (")", "]"))
            if depth < 0:
                break
        if depth:
            raise ValueError("its brackets do not match")
        return f"(?:{_joined(self._piece(token, within) for token in tokens)})"

    def _piece(self, token: re.Match[str], within: tuple[str, ...]) -> str:
        match token.lastgroup:
            case "sign" if token[0] in _SIGNS:
                return _SIGNS[token[0]]
            case "alias":
                return ""
            case "count":
                low, *high = re.split(r"\.\.|,", token[0].strip("~{}").replace(" ", ""))
                return f"{{{','.join([low or '0', *high])}}}"
            case "name" if token[0].islower():
                return self.pattern(token[0], within)
            case "name":
                terminal = self.pattern(token[0], within)
            case "string":
                terminal = f"(?{token['any_case'] or ''}:{_escaped(token['text'])})"
            case "range":
                terminal = f"[{_escaped(token['low'])}-{_escaped(token['high'])}]"
            case "regex":
                terminal = f"(?{token['flags']}:{token['body']})"
            case _:
                raise ValueError(f"{token[0][:80]} is not supported there")
        in_rule = within and within[-1].islower()
        return f"(?:{self._ignorable}{terminal})" if in_rule and self._ignorable else terminal


def _statements(source: str) -> list[_Tokens]:
    """A line continues the one before if it starts with `|`, or if a bracket is open."""
    statements: list[_Tokens] = []
    new_line, depth = True, 0
    for token in _TOKEN.finditer(source):
        if token[0] in ('"', "/"):
            raise ValueError(f"a {token[0]} is not closed on its line")
        if token.lastgroup == "end":
            new_line = new_line or depth <= 0
        elif token.lastgroup != "blank":
            if not statements or (new_line and token[0] != "|"):
                statements.append([])
            statements[-1].append(token)
            new_line, depth = False, depth + (token[0] in ("(", "[")) - (token[0] in (")", "]"))
    return statements


def _joined(pieces: Iterator[str], separator: str = "") -> str:
    """Joins with a limit on length, since rules that each use the next twice grow exponentially."""
    kept, length = [], 0
    for piece in pieces:
        if (length := length + len(piece)) > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"with its rules written out, it is over {MAX_PATTERN_CHARACTERS:,} characters")
        kept.append(piece)
    return separator.join(kept)


def _escaped(literal: str) -> str:
    try:
        text = json.loads(re.sub(r"\\(?:x(?=\w\w)|(.))", lambda it: it[0] if it[1] else r"\u00", literal))
    except ValueError:
        raise ValueError(f"the string {literal[:80]} cannot be read") from None
    return "".join(it if it.isascii() and it.isalnum() else rf"\x{{{ord(it):x}}}" for it in text)


_COMMON = _LarkGrammar(_COMMON_GRAMMAR)
