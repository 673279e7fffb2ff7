"""How much of the user's text a tokenizer loses."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from codistill.data.vocabulary import Vocabulary
from codistill.utils.errors import logger

_NOTEWORTHY_SHARE = 0.01


class Unknown(NamedTuple):
    tokens: float
    characters: float
    """One unknown token may stand for a whole unspaced sentence, so this share tells more."""


def check_coverage(vocabulary: Vocabulary, texts: Sequence[str]) -> Unknown:
    """The shares of `texts` that become the unknown token. Any large loss gets a notice."""
    tokenizer, unk = vocabulary.text_tokenizer(), vocabulary.special_ids.get("unk")
    encodings = tokenizer.encode_batch(list(texts))
    spans = [
        stop - start
        for encoding in encodings
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == unk
    ]
    letters = Counter(character for text in texts for character in "".join(text.split()))
    total = max(1, letters.total())
    unknown = Unknown(len(spans) / max(1, sum(map(len, encodings))), sum(spans) / total)
    if unknown.characters > _NOTEWORTHY_SHARE:
        logger.warning(
            f"{unknown.characters:.0%} of the text becomes {vocabulary.special_tokens['unk_token']}"
            ", since the tokenizer lacks its characters or takes a long run without spaces for "
            "one word; a tokenizer from --tokenizer_type bpe keeps all text"
        )
    if normalizer := tokenizer.normalizer:
        stripped = [c for c in letters if _marks(normalizer.normalize_str(c)) < _marks(c)]
        if (share := sum(letters[c] for c in stripped) / total) > _NOTEWORTHY_SHARE:
            logger.warning(
                f"the tokenizer strips accents, vowel signs or voicing marks from {share:.0%} of "
                "the characters, so different words may merge; one that is trained with "
                "--no_do_lower_case or --tokenizer_type bpe keeps them"
            )
    return unknown


def _marks(text: str) -> int:
    return sum(unicodedata.category(c) == "Mn" for c in unicodedata.normalize("NFD", text))
