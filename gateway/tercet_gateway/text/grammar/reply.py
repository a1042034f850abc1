"""Writes the grammar of one reply, in llguidance's Lark syntax.

Free text runs until it has spelt an opening, or until the token for one. From there on all is prescribed.
Of two lexemes that match, a lazy one wins, and that is what ends the text.
"""

from collections.abc import Collection, Mapping

from tercet_gateway.text.grammar.lark import string
from tercet_gateway.text.output.parser import OutputFormat
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.text.tools import END_THINK, THINK, ToolCallFormat

_LEXEMES = {"TEXT": "/(?s:.*)/", "BLANK": r"/[ \t\r\n]*/", "GAP": r"/\n{0,2}/"}


def write_grammar(
    layout: OutputFormat,
    vocabulary: ModelTokenizer,
    stop_tokens: Collection[int],
    *,
    tools: Mapping[str, str],
    most_calls: int,
    answer: str | None,
) -> str:
    """`tools` has the rules of each that may be called. `answer` has those of an answer, if it has one."""
    writer, free = _GrammarWriter(vocabulary), answer is None and layout.calls != "only"
    anywhere = bool(layout.form and layout.form.after_text)
    before = ("TEXT" if anywhere else "BLANK") if free else ""
    options = []
    if layout.form and tools:
        calls = writer.calls(layout.form, tools, most_calls)
        for opening, lead in layout.openings.items():
            options.append(f"{writer.after(before, opening)} {writer.literal(lead)} {calls}")
    if answer is not None and layout.calls != "only":
        options.append(writer.schema(answer))
    elif layout.form and not tools:
        bans = (f"~({before} {string(opening)} TEXT)" for opening in layout.form.openings)
        writer.rules["NO_CALL"] = " & ".join(("TEXT", *bans))
        options.append("NO_CALL")
    elif free:
        options.append("TEXT")
    thought = ""
    if layout.thought != "never":
        thought = f"{writer.after('TEXT', END_THINK)} {'' if free else 'GAP'}"
    if layout.thought == "maybe":
        thought = f"({writer.after('BLANK' if free else '', THINK)} {thought})?"
    # vLLM by itself allows only the tokenizer's end token, which is not always the one that ends a turn.
    end = f"<[{','.join(map(str, sorted(stop_tokens)))}]>?"
    rules = {"start": f"{thought} ({' | '.join(options)}) {end}", **writer.rules, **_LEXEMES}
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


class _GrammarWriter:
    def __init__(self, vocabulary: ModelTokenizer) -> None:
        self.rules: dict[str, str] = {}
        self._vocabulary = vocabulary

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules[name + options] = body
        return name

    def schema(self, text: str) -> str:
        """Adds the rules of `Enforced.text`, and returns the name of its first."""
        start, *lines = text.split("\n")
        for line in lines:
            name, _, self.rules[name] = line.partition(": ")
        return start

    def literal(self, text: str) -> str:
        parts = self._vocabulary.split_at_markers(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else string(part) for part in parts)

    def after(self, lexeme: str, marker: str) -> str:
        """A marker, after that lexeme if there is one."""
        if not lexeme:
            return self.literal(marker)
        spelt = self.rule(f"{lexeme} {string(marker)}", "[lazy]")
        literal = self.literal(marker)
        return spelt if literal == string(marker) else f"({spelt} | {lexeme} {literal})"

    def calls(self, form: ToolCallFormat, tools: Mapping[str, str], most: int) -> str:
        each = [f"{self.literal(name + form.middle)} {self.schema(schema)}" for name, schema in tools.items()]
        call = self.rule(" | ".join(each))
        more = f"({self.literal(form.between)} {call}){{0,{most - 1}}}" if form.between and most > 1 else ""
        return self.rule(f"{call} {more} {self.literal(form.closing)}")
