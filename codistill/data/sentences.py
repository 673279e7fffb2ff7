"""Splitting a paragraph into sentences."""

import re

_END = re.compile(r"""[.!?…]["'”’)\]_]*(?: ["”](?= ["“A-Z]))? |[。！？]+["”’」』）]*""")  # noqa: RUF001
_OPENERS = "\"'“‘([_ "
_ABBREVIATIONS = re.compile(
    "(?i:mr|mrs|ms|messrs|dr|prof|st|mt|jr|sr|capt|lt|sgt|vs|cf|al|viz|eq|vol|pp|ch|inc|ltd|corp)"
    "|Rev|Hon|Gen|Col|Gov|Sen|Rep|Co|Figs?|Sec|Jan|Feb|Apr|Aug|Sept|Oct|Nov|Dec"
)
_INITIALS = re.compile(r"(?:[^\W\d_]\.)+[^\W\d_]|[A-HJ-Z]")


def split_sentences(paragraph: str) -> list[str]:
    """Cut after `.`, `!` or `?`, unless it ends an abbreviation or the sentence goes on."""
    text = " ".join(paragraph.split())
    # In text with capitals, a small letter means that the sentence goes on.
    capitalised = not text.islower()
    sentences, start = [], 0
    for end in _END.finditer(text):
        following = text[end.end() : end.end() + 4].lstrip(_OPENERS)[:1]
        if not following or (capitalised and following.islower()) or following in ".,;:":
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
    return line.rstrip("\"'”’)]_」』 ").endswith((*".!?…", *"。！？"))  # noqa: RUF001
