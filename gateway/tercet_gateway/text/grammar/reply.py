"""Writes the grammar of one reply, in llguidance's Lark syntax.

Text is unconstrained until it contains an opening marker, as characters or as a token. The rest is fixed by
the call format and the schemas. The marker ends the text because llguidance prefers a lazy lexeme.
"""

from collections.abc import Collection, Mapping

from tercet_gateway.text.formats import END_THINK, THINK, OutputFormat, ToolCallFormat
from tercet_gateway.text.grammar.lark import string
from tercet_gateway.text.tokenizer import ModelTokenizer

_LEXEMES = {"TEXT": "/(?s:.*)/", "BLANK": r"/[ \t\r\n]*/", "GAP": r"/\n{0,2}/"}


def write_grammar(
    output_format: OutputFormat,
    tokenizer: ModelTokenizer,
    stop_tokens: Collection[int],
    *,
    tools: Mapping[str, str],
    max_calls: int,
    answer: str | None,
) -> str:
    """`tools` has the compiled schema of each tool that may be called, and `answer` the answer's, if any."""
    writer, free = _GrammarWriter(tokenizer), answer is None and output_format.calls != "only"
    call_format = output_format.call_format
    anywhere = bool(call_format and call_format.allows_text_before)
    before = ("TEXT" if anywhere else "BLANK") if free else ""
    options = []
    if call_format and tools:
        calls = writer.calls(call_format, tools, max_calls)
        for opening, lead in output_format.openings.items():
            options.append(f"{writer.after(before, opening)} {writer.literal(lead)} {calls}")
    if answer is not None and output_format.calls != "only":
        options.append(writer.schema(answer))
    elif call_format and not tools:
        bans = (f"~({before} {string(opening)} TEXT)" for opening in call_format.openings)
        writer.rules["NO_CALL"] = " & ".join(("TEXT", *bans))
        options.append("NO_CALL")
    elif free:
        options.append("TEXT")
    reasoning = ""
    if output_format.reasoning != "never":
        reasoning = f"{writer.after('TEXT', END_THINK)} {'' if free else 'GAP'}"
    if output_format.reasoning == "maybe":
        reasoning = f"({writer.after('BLANK' if free else '', THINK)} {reasoning})?"
    # vLLM by itself allows only the tokenizer's end token, which is not always the one that ends a turn.
    end = f"<[{','.join(map(str, sorted(stop_tokens)))}]>?"
    rules = {"start": f"{reasoning} ({' | '.join(options)}) {end}", **writer.rules, **_LEXEMES}
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


class _GrammarWriter:
    """Collects a grammar's rules. Each method returns the Lark expression for what it added."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self.rules: dict[str, str] = {}
        self._tokenizer = tokenizer

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self.rules)}"
        self.rules[name + options] = body
        return name

    def schema(self, text: str) -> str:
        """Adds the rules of a `CompiledSchema.text`."""
        start, *lines = text.split("\n")
        for line in lines:
            name, _, self.rules[name] = line.partition(": ")
        return start

    def literal(self, text: str) -> str:
        parts = self._tokenizer.split_at_markers(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else string(part) for part in parts)

    def after(self, lexeme: str, marker: str) -> str:
        """A marker, after that lexeme if there is one."""
        if not lexeme:
            return self.literal(marker)
        spelled = self.rule(f"{lexeme} {string(marker)}", "[lazy]")
        literal = self.literal(marker)
        return spelled if literal == string(marker) else f"({spelled} | {lexeme} {literal})"

    def calls(self, call_format: ToolCallFormat, tools: Mapping[str, str], max_calls: int) -> str:
        after_name, between = call_format.after_name, call_format.between
        each = [f"{self.literal(name + after_name)} {self.schema(schema)}" for name, schema in tools.items()]
        call = self.rule(" | ".join(each))
        more = f"({self.literal(between)} {call}){{0,{max_calls - 1}}}" if between and max_calls > 1 else ""
        return self.rule(f"{call} {more} {self.literal(call_format.closing)}")
