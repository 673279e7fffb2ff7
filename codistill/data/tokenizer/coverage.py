"""How much of the user's text a tokenizer loses."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import normalizers, pre_tokenizers

from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import logger

_NOTEWORTHY_SHARE = 0.01
_LONGEST_WORD = 100
"""WordPiece reads a longer one as the unknown token."""


class Unknown(NamedTuple):
    tokens: float
    characters: float
    """One unknown token may stand for a whole unspaced sentence, so this share tells more."""


def needs_accents(texts: Sequence[str]) -> bool:
    """Whether accents, vowel signs or voicing marks are so common that words depend on them."""
    return _stripped_share(normalizers.BertNormalizer(), _letters(texts)) > _NOTEWORTHY_SHARE


def lacks_spaces(texts: Sequence[str]) -> bool:
    """Whether WordPiece would lose much of the text, in runs that are too long to be words."""
    normalize = normalizers.BertNormalizer(lowercase=False).normalize_str
    split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    sizes = [len(word) for text in texts for word, _ in split(normalize(text))]
    return sum(size for size in sizes if size > _LONGEST_WORD) > _NOTEWORTHY_SHARE * sum(sizes)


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
    letters = _letters(texts)
    total = max(1, letters.total())
    unknown = Unknown(len(spans) / max(1, sum(map(len, encodings))), sum(spans) / total)
    if unknown.characters > _NOTEWORTHY_SHARE:
        logger.warning(
            f"{unknown.characters:.0%} of the text becomes {vocabulary.special_tokens['unk_token']}"
            ", since the tokenizer lacks its characters or takes a long run without spaces for "
            "one word; a tokenizer from --tokenizer_type bpe keeps all text"
        )
    normalizer = tokenizer.normalizer
    if normalizer and (share := _stripped_share(normalizer, letters)) > _NOTEWORTHY_SHARE:
        logger.warning(
            f"the tokenizer strips accents, vowel signs or voicing marks from {share:.0%} of the "
            "characters, so different words may merge; one that is trained without "
            "--do_lower_case keeps them"
        )
    return unknown


def _letters(texts: Sequence[str]) -> Counter[str]:
    return Counter(character for text in texts for character in "".join(text.split()))


def _stripped_share(normalizer: normalizers.Normalizer, letters: Counter[str]) -> float:
    stripped = [c for c in letters if _marks(normalizer.normalize_str(c)) < _marks(c)]
    return sum(letters[c] for c in stripped) / max(1, letters.total())


def _marks(text: str) -> int:
    return sum(unicodedata.category(c) == "Mn" for c in unicodedata.normalize("NFD", text))
