"""Writes the grammar of one reply, in llguidance's Lark syntax.

Text is unconstrained until it contains a marker, as characters or as a token. The rest is fixed by the
model's format and the schemas.
"""

from collections.abc import Collection, Iterable, Mapping

from tercet_gateway.text.call_format import ID, NAME, ToolCallFormat, trigger, with_name
from tercet_gateway.text.formats import OutputFormat, Section
from tercet_gateway.text.grammar.lark import ANY_TEXT, ending_with, lexeme_rule, literal, short_hash, string
from tercet_gateway.text.tokenizer import ModelTokenizer

_MAX_KEYS_BEFORE_NAME = 500
"""Until it has a call's name, llguidance follows every tool's schema, and it has room for only so many."""
_LEXEMES = {"TEXT": ANY_TEXT, "BLANK": r"/[ \t\r\n]*/", "GAP": r"/\n{0,4}| /"}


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
    writer = _ReplyWriter(output_format, tokenizer)
    if tools and (call_format := output_format.model.tool_calls):
        writer.add_calls(call_format, tools, max_calls)
    if answer is not None:
        writer.answer = writer.schema(answer)
    # vLLM by itself allows only the tokenizer's end token, which is not always the one that ends a turn.
    end = f"{_token_of(stop_tokens)}?"
    rules = {"start": f"({writer.reply()}) {end}", **writer.rules, **_LEXEMES}
    return "".join(f"{name}: {body}\n" for name, body in rules.items())


class _ReplyWriter:
    """Collects a grammar's rules. Each method returns the Lark expression for what it added."""

    def __init__(self, output_format: OutputFormat, tokenizer: ModelTokenizer) -> None:
        self.rules: dict[str, str] = {}
        self.answer = ""
        """The rule of the answer's schema, if it has one."""
        self._format, self._model, self._tokenizer = output_format, output_format.model, tokenizer
        self._calls = ""
        """The rule of the calls from the first name on, if there may be any."""
        self._free = not output_format.has_schema and output_format.calls != "only"

    def schema(self, text: str) -> str:
        """Adds the rules of a `CompiledSchema.text`."""
        start, *lines = text.split("\n")
        for line in lines:
            name, _, self.rules[name] = line.partition(": ")
        return start

    def add_calls(self, calls: ToolCallFormat, tools: Mapping[str, str], max_calls: int) -> None:
        shared = "" if NAME in calls.heads[0] or len(calls.heads) == 1 else self._rule(self._any(calls.heads))
        keys = sum(schema.count('": "') + 1 for schema in tools.values())
        each, name_last = [], calls.name_last if keys <= _MAX_KEYS_BEFORE_NAME else None
        for name, schema in tools.items():
            head = (
                f"{string(name)} {shared}"
                if shared
                else self._any(name + it for it in with_name(calls.heads, name))
            )
            each.append(f"{self._literal(calls.before_name)} {head} {self.schema(schema)}")
            if name_last:
                before, after = map(self._literal, with_name(name_last, name))
                each.append(f"{before} {self.schema(schema)} {after}")
        call, more = self._rule(" | ".join(each)), ""
        if calls.separators and max_calls > 1:
            more = f"({self._any(calls.separators)} {call}){{0,{max_calls - 1}}}"
        after = "TEXT" if calls.text_after and self._free else ""
        self._calls = self._rule(f"{call} {more} {self._any(calls.closings)} {after}")

    def reply(self) -> str:
        form, model, within = self._format, self._model, self._format.start.within
        if within and form.reasoning != "begun":
            return self._answer(within)
        # Where any text may come, it has the blanks before a marker in it.
        is_open = self._free and bool(model.bare)
        body, gap = self._rule(self._body(is_open)), "" if is_open else "GAP"
        if form.reasoning == "begun":
            return self._thought(within or model.thoughts[0], f"{gap} {body}")
        first_gap = gap if model.has_gap or form.start.closed else ""
        options = [body]
        for section in model.thoughts if form.reasoning == "maybe" else ():
            opening = self._opening(section.opening, is_open)
            if model.lone_closing:
                options.append(f"{self._opening(section.closing, is_open)} {gap} {body}")
            again = f"({self._text_to(section.closing)} {gap} {opening})*" if model.header_end else ""
            options.append(f"{opening} {again} {self._thought(section, f'{gap} {body}')}")
        return f"{first_gap} ({' | '.join(options)})"

    def _thought(self, section: Section, rest: str) -> str:
        """Reasoning may quote the tags of calls, as the system prompt does. Only a whole lead ends it."""
        leads = section.to_calls if self._calls else ()
        quotable = {it: parts for it in leads if (parts := self._tag_and_text(it))}
        others = tuple(it for it in leads if it not in quotable)
        tags = self._any_tags(withheld=(*self._model.text_markers, *others))
        options = [f"{tags} {self._after('TEXT', section.closing)} {rest}"]
        options += self._to_calls(section._replace(to_calls=others), tags, "TEXT")
        for lead, (tag, text) in quotable.items():
            spelled, after_tag = (self._lexeme(it, True) for it in (f"TEXT {string(lead)}", string(text)))
            options.append(f"{tags} ({spelled} | TEXT <[{tag}]> {after_tag}) {self._calls}")
        return _either(options)

    def _tag_and_text(self, lead: str) -> tuple[int, str] | None:
        match self._tokenizer.split_at_markers(lead):
            case [int(tag), str(text)] if tag in self._tokenizer.tags and ID not in text:
                return tag, text
        return None

    def _any_tags(self, text: str = "TEXT", withheld: tuple[str, ...] | None = None) -> str:
        """Text up to any tags, such as `<code>`, but those of markers. llguidance matches them only by id."""
        tokenizer, markers = self._tokenizer, self._model.all_markers
        tags = tokenizer.tags - tokenizer.marker_tokens(markers if withheld is None else withheld)
        if not tags:
            return ""
        # It gives a token to only one of the sets that have it, so no two sets may overlap.
        apart = tags & tokenizer.marker_tokens(markers)
        sets = [_token_of([it]) for it in sorted(apart)] + [_token_of(tags - apart)] * (tags != apart)
        body = f"({text} {_either(sets)})*"
        self.rules[name := f"tags_{short_hash(body)}"] = body
        return name

    def _body(self, is_open: bool) -> str:
        """Everything after the reasoning."""
        form, model, options = self._format, self._model, []
        markers = [it.opening for it in (*model.thoughts, *model.answers, *model.preambles)]
        for lead in form.openings if self._calls else ():
            start = trigger(lead, markers) if is_open else ""
            options.append(
                f"{self._opening(start, is_open)} {self._literal(lead[len(start) :])} {self._calls}"
            )
        for section in model.answers if form.calls != "only" else ():
            options.append(f"{self._opening(section.opening, is_open)} {self._answer(section)}")
        preambles = [
            f"{self._opening(it.opening, False)} {self._text_to(it.closing)} GAP"
            for it in (model.preambles if self._free else ())
        ]
        return f"{_either(preambles)}* {_either(options)}" if preambles else _either(options)

    def _answer(self, section: Section) -> str:
        """An answer after its opening, with any calls that follow it."""
        if not self._free:
            at_start = self._format.start.within == section and self._calls
            options = (
                [f"{self._any(section.to_calls)} {self._calls}"] if at_start and section.to_calls else []
            )
            if self._format.calls != "only":
                end = f"({self._literal(section.closing)})?" if section.closing else ""
                options.append(f"{self.answer} {end} {'GAP' * self._model.trims_end}")
            return _either(options or [f"{self._any(self._format.openings)} {self._calls}"])
        text = "TEXT"
        if self._format.calls == "banned":
            bans = [f"TEXT {string(trigger(it, [section.closing]))} TEXT" for it in section.to_calls]
            bans += [
                f"BLANK {string(trigger(it, ()))} TEXT" for it in self._format.openings if not section.opening
            ]
            text = self._lexeme(" & ".join(["TEXT", *(f"~({it})" for it in bans)]), False)
        closed = [f"{self._text_to(section.closing, text)} GAP"] if section.closing else []
        tags = self._any_tags(text)
        return _either([f"{tags} {text}", *closed, *self._to_calls(section, tags, text)])

    def _to_calls(self, section: Section, tags: str, text: str) -> list[str]:
        options = []
        for lead in section.to_calls if self._calls else ():
            closes = section.closing and lead.startswith(section.closing)
            start = section.closing if closes else trigger(lead, [section.closing])
            rest = self._literal(lead[len(start) :])
            options.append(f"{tags} {self._after(text, start)} {rest} {self._calls}")
        return options

    def _opening(self, marker: str, is_open: bool) -> str:
        if is_open and marker:
            return self._after("BLANK", marker)
        # The lexer never goes back, so `to=self` as one lexeme would rule out a call `to=search`.
        shared = next((it for it in self._format.openings if marker.startswith(it)), "")
        return f"{self._literal(shared)} {self._literal(marker[len(shared) :])}"

    def _text_to(self, marker: str, text: str = "TEXT") -> str:
        return f"{self._any_tags(text)} {self._after(text, marker)}"

    def _after(self, text: str, marker: str) -> str:
        return ending_with(text, marker, self._tokenizer.split_at_markers, self._lexeme)

    def _literal(self, text: str) -> str:
        return literal(text, self._tokenizer.split_at_markers)

    def _any(self, texts: Iterable[str]) -> str:
        return _either([self._literal(it) or '""' for it in texts])

    def _rule(self, body: str) -> str:
        self.rules[name := f"rule_{len(self.rules)}"] = body
        return name

    def _lexeme(self, body: str, lazy: bool) -> str:
        name, definition = lexeme_rule(body, lazy)
        self.rules[definition] = body
        return name


def _token_of(tokens: Iterable[int]) -> str:
    return f"<[{','.join(map(str, sorted(tokens)))}]>"


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
