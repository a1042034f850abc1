"""The regular expressions by which each family splits a text into pieces. No token spans two pieces."""

_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_NOT_HAN = r"&&[^\p{Han}]"


def _words(upper: str, lower: str, ending: str = f"{_CONTRACTION}?") -> str:
    return f"{_LEAD}[{upper}]*[{lower}]+{ending}|{_LEAD}[{upper}]+[{lower}]*{ending}"


def _pattern(words: str, after_marks: str = r"\r\n", digits: str = r"\p{N}{1,3}") -> str:
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


KIMI = _pattern(r"[\p{Han}]+|" + _words(_UPPER + _NOT_HAN, _LOWER + _NOT_HAN))
LLAMA_3 = _pattern(rf"{_CONTRACTION}|{_LEAD}\p{{L}}+")
LLAMA_4 = _pattern(_words(_UPPER, _LOWER), r"\r\n/")
TEKKEN = _pattern(_words(_UPPER, _LOWER, ""), r"\r\n/", r"\p{N}")
