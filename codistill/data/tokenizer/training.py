"""Training a tokenizer. The same sentences always give the same one."""

from collections import Counter
from collections.abc import Callable, Iterable

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer, WordPieceTrainer

from codistill.data.tokenizer.classes import bert_tokenizer, wordpiece
from codistill.data.tokenizer.vocabulary import SPECIAL_TOKENS, Vocabulary
from codistill.errors import InputError

Sentences = Callable[[], Iterable[str]]


def train_wordpiece(
    sentences: Sentences, size: int, lowercase: bool, strip_accents: bool | None = None
) -> Vocabulary:
    """Learn at most `size` pieces."""
    settings = {"do_lower_case": lowercase, "strip_accents": strip_accents}
    tokenizer = bert_tokenizer({}, settings)
    alphabet, continuations = _alphabet(sentences(), tokenizer, size * 2 // 3)
    # The trainer breaks ties by id, and numbers the one-letter pieces in hash order.
    # Listing them as special tokens numbers them here instead.
    trainer = WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*SPECIAL_TOKENS.values(), *alphabet, *continuations],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences(), trainer)
    ids = tokenizer.get_vocab()
    return wordpiece(sorted(ids, key=ids.__getitem__), **settings)


def train_bpe(sentences: Sentences, size: int, lowercase: bool) -> Vocabulary:
    """Byte-level BPE, whose trainer breaks ties by id."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(alphabet) + len(SPECIAL_TOKENS)):
        raise InputError(f"--vocab_size must be at least {least} for BPE, to hold every byte")
    tokenizer = Tokenizer(models.BPE())
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # [MASK] stands for a word together with the space before it.
    special = [
        AddedToken(token, lstrip=token == "[MASK]", special=True, normalized=False)
        for token in SPECIAL_TOKENS.values()
    ]
    trainer = BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sentences(), trainer)
    return Vocabulary.of(tokenizer, {}, "the new tokenizer")


def _alphabet(
    sentences: Iterable[str], tokenizer: Tokenizer, budget: int
) -> tuple[list[str], list[str]]:
    """The commonest characters and their `##` forms, up to `budget` pieces in all."""
    raw: Counter[str] = Counter()
    for sentence in sentences:
        raw.update(sentence)
    normalize = tokenizer.normalizer.normalize_str
    counts: Counter[str] = Counter()
    for character, count in raw.items():
        for normal in "".join(normalize(character).split()):
            counts[normal] += count
    alphabet: list[str] = []
    continuations: list[str] = []
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        if len(alphabet) + len(continuations) + 2 > budget:
            break
        alphabet.append(character)
        if len(tokenizer.pre_tokenizer.pre_tokenize_str(normalize(f"a{character}"))) == 1:
            continuations.append(f"##{character}")
    return sorted(alphabet), sorted(continuations)
