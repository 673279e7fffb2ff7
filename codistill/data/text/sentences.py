"""Splitting a paragraph into sentences."""

import re

import regex

# Unicode's sentence terminators, which lie in its first two planes, and Tibetan's shad.
_TERMINATORS = regex.findall(r"[\p{Sentence_Terminal}།༎]", "".join(map(chr, range(1 << 17))))
_CJK_STOPS = "。！？"  # noqa: RUF001
_OTHER_STOPS = "".join(stop for stop in _TERMINATORS if stop not in f".!?{_CJK_STOPS}")
_LATIN_END = r"""[.!?…]["'”’)\]_]*(?: ["”](?= ["“A-Z]))? """
_CJK_END = f"""[{_CJK_STOPS}]+["”’」』）]*"""  # noqa: RUF001
# Not a decimal point. A verse's number stands between double dandas.
_OTHER_END = rf"""[{_OTHER_STOPS}]+(?!(?<=\d.)\d)(?: ?\d+ ?॥)?["'”’»)\]」』）]*"""  # noqa: RUF001
_INDIC = "[\u0900-\u0dff]"
_TYPED_DANDA = rf"(?<={_INDIC}) ?\|+"
# Thai and Lao have no terminator. A space ends a clause or a sentence, unless it sets off a
# mark of repetition.
_CLAUSE_END = "(?<=[\u0e01-\u0e45\u0e47-\u0ec5\u0ec7-\u0ecd]) (?=[\u0e01-\u0e44\u0e81-\u0ec4])"
_SHORTEST_CLAUSE = 40

_END = re.compile(f"{_LATIN_END}|{_CJK_END}")
_ANY_END = re.compile(
    f"{_END.pattern}|(?P<sure>{_OTHER_END}|{_TYPED_DANDA})|(?P<clause>{_CLAUSE_END})"
)
_OTHER_SCRIPT = re.compile("[^\0-\u052f\u2010-\u2022…]")  # _END is faster, and does for the rest.
_LAST_MARK = re.compile(f"(?:[.!?…{_CJK_STOPS}{_OTHER_STOPS}]|{_TYPED_DANDA})$")
_OPENERS = "\"'“‘([_ "
_ABBREVIATIONS = re.compile(
    "(?i:mr|mrs|ms|messrs|dr|prof|st|mt|jr|sr|capt|lt|sgt|vs|cf|al|viz|eq|vol|pp|ch|inc|ltd|corp)"
    "|Rev|Hon|Gen|Col|Gov|Sen|Rep|Co|Figs?|Sec|Jan|Feb|Apr|Aug|Sept|Oct|Nov|Dec"
)
_INITIALS = re.compile(r"(?:[^\W\d_]\.)+[^\W\d_]|[A-HJ-Z]")


def split_sentences(paragraph: str) -> list[str]:
    """Cut after each terminator, unless it ends an abbreviation or the sentence goes on."""
    text = " ".join(paragraph.split())
    # In text with capitals, a small letter means that the sentence goes on.
    capitalised = not text.islower()
    sentences, start = [], 0
    for end in (_ANY_END if _OTHER_SCRIPT.search(text) else _END).finditer(text):
        following = text[end.end() : end.end() + 4].lstrip(_OPENERS)[:1]
        # Georgian letters count as small, but its sentences start with them.
        small = following.islower() and not "\u10d0" <= following <= "\u10ff"
        if not following or following in ".,;:":
            continue
        if capitalised and small and end.lastgroup != "sure":
            continue
        if end.lastgroup == "clause" and end.start() - start < _SHORTEST_CLAUSE:
            continue
        if end[0] == ". ":
            word = text[max(start, end.start() - 12) : end.start()].rpartition(" ")[2]
            word = word.lstrip(_OPENERS)
            numbered = word.lower() == "no" and following.isdigit()
            if numbered or _ABBREVIATIONS.fullmatch(word) or _INITIALS.fullmatch(word):
                continue
        sentences.append(text[start : end.end()].strip())
        start = end.end()
    if rest := text[start:].strip():
        sentences.append(rest)
    return sentences


def ends_sentence(line: str) -> bool:
    return bool(_LAST_MARK.search(line.rstrip("\"'”’)]_」』 ")[-3:]))
