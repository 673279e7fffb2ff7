"""A vocabulary and its tokenizer, in BERT's own form: WordPiece tokens in a `vocab.txt`."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import WordPieceTrainer

from codistill.errors import InputError, abridged, warn_once
from codistill.storage.files import read_json, read_text
from codistill.storage.local import write_json, write_text

SETTINGS_FILE = "tokenizer_config.json"
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json", SETTINGS_FILE)
SPECIAL_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    lowercase: bool
    """Whether text is lower-cased before it is split."""
    strip_accents: bool | None = None
    """None strips them when lower-casing."""
    split_chinese: bool = True

    @classmethod
    def read(cls, path: Path, lowercase: bool | None = None) -> Self:
        """Read a `vocab.txt`. Its casing comes from the settings beside it, or from its tokens."""
        tokens = [line.strip(" \t") for line in read_text(path).split("\n")]
        while tokens and not tokens[-1]:
            tokens.pop()
        if missing := [token for token in SPECIAL_TOKENS.values() if token not in tokens]:
            raise InputError(
                f"{path} lacks {', '.join(missing)}; expected a WordPiece vocab.txt, a token a line"
            )
        if "" in tokens:
            raise InputError(
                f"{path}: line {tokens.index('') + 1} is blank, which would shift every later "
                "token's id; remove it, or put a token there"
            )
        settings = read_settings(path.parent)
        if lowercase is None:
            lowercase = settings.get("do_lower_case")
        if lowercase is None:
            lowercase = _is_uncased(tokens, path)
        chinese = settings.get("tokenize_chinese_chars") is not False
        return cls(tuple(tokens), lowercase, settings.get("strip_accents"), chinese)

    @classmethod
    def train(
        cls,
        sentences: Callable[[], Iterable[str]],
        size: int,
        lowercase: bool,
        strip_accents: bool | None = None,
    ) -> Self:
        """Learn at most `size` pieces. The same sentences always give the same vocabulary."""
        tokenizer = _pipeline(
            models.WordPiece(unk_token="[UNK]"), lowercase, strip_accents=strip_accents
        )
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
        return cls(tuple(sorted(ids, key=ids.__getitem__)), lowercase, strip_accents)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def special_tokens(self) -> dict[str, str]:
        return SPECIAL_TOKENS

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """By role: "pad", "cls", "sep", "mask" and, if there is one, "unk"."""
        return {role.removesuffix("_token"): self.ids[t] for role, t in self.special_tokens.items()}

    @property
    def reserved_ids(self) -> list[int]:
        """The tokens that never stand in for a masked one."""
        return sorted(self.special_ids.values())

    @property
    def is_wordpiece(self) -> bool:
        return True

    @cached_property
    def fingerprint(self) -> str:
        """The number of tokens, and a hash of which token has which id."""
        return self._fingerprint(len(self))

    def reads(self, fingerprint: str) -> bool:
        """Whether that vocabulary's ids mean the same here. This one may have added tokens."""
        size = fingerprint.partition(":")[0]
        longer = size.isdigit() and int(size) < len(self)
        return fingerprint == (self._fingerprint(int(size)) if longer else self.fingerprint)

    def extends(self, other: "Vocabulary") -> bool:
        return self.reads(other.fingerprint)

    def splits_like(self, other: "Vocabulary") -> bool:
        """Whether both give the same ids for a text. Either may have added tokens of its own.

        Files that differ can mean the same, so this tries them on words from the vocabulary.
        """
        if self == other:
            return True
        short, long = sorted((self, other), key=len)
        if not long.extends(short):
            return False
        sample = set(range(0, len(short), 1 + len(short) // 2000)) - set(short.reserved_ids)
        words = [short.decode([number]).strip() for number in sorted(sample)]
        texts = [f" {text}" for word in [*words, "déjà", "中文"] for text in (word, word.upper())]
        ours, theirs = (each.text_tokenizer().encode_batch(texts) for each in (short, long))
        pairs = zip(ours, theirs, strict=True)
        return all(a.ids == b.ids or max(b.ids, default=0) >= len(short) for a, b in pairs)

    def _fingerprint(self, size: int) -> str:
        # A token that is listed twice has only its later id.
        tokens = [t if self.ids[t] == n else "" for n, t in enumerate(self.tokens[:size])]
        return f"{size}:{hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:32]}"

    def word_parts(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token: whether it may continue a word, and whether another may continue it."""
        return np.char.startswith(self.tokens, "##"), np.ones(len(self), bool)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.tokens[number] for number in ids).replace(" ##", "")

    def export(self, folder: Path, max_length: int, token_types: bool) -> None:
        """Write what `AutoTokenizer` loads, for a model that takes token types or does not."""
        write_text(folder / "tokenizer.json", self.model_tokenizer().to_str(pretty=True))
        self.write(
            folder,
            tokenizer_class="BertTokenizer" if token_types else "PreTrainedTokenizerFast",
            model_input_names=["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
            model_max_length=max_length,
            **SPECIAL_TOKENS,
        )

    def text_tokenizer(self) -> Tokenizer:
        """For raw text: it adds no special tokens, and reads "[MASK]" as ordinary characters."""
        model = models.WordPiece(self.ids, unk_token="[UNK]")
        unusual = {"strip_accents": self.strip_accents, "handle_chinese_chars": self.split_chinese}
        return _pipeline(model, self.lowercase, **unusual)

    def model_tokenizer(self) -> Tokenizer:
        """For prompts: it knows the special tokens, and adds [CLS] and [SEP]."""
        tokenizer = self.text_tokenizer()
        tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
        tokenizer.post_processor = processors.BertProcessing(
            ("[SEP]", self.ids["[SEP]"]), ("[CLS]", self.ids["[CLS]"])
        )
        tokenizer.decoder = decoders.WordPiece()
        return tokenizer

    def write(self, folder: Path, **settings: object) -> None:
        """Write `vocab.txt`, and its casing with any other `settings` beside it."""
        if self.strip_accents is not None:
            settings["strip_accents"] = self.strip_accents
        if not self.split_chinese:
            settings["tokenize_chinese_chars"] = False
        usual = {"do_lower_case": self.lowercase, "tokenizer_class": "BertTokenizer"}
        write_json(folder / SETTINGS_FILE, usual | settings)
        write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS_FILE
    settings = read_json(path) if path.exists() else {}
    for key in ("do_lower_case", "strip_accents", "tokenize_chinese_chars"):
        if not isinstance(settings.get(key), bool | None):
            raise InputError(f"{path}: {key} must be true or false, not {settings[key]!r}")
    return settings


def check_same_vocabulary(
    of_shards: Vocabulary | None, shards: str, of_model: Vocabulary | None, model: str
) -> None:
    if (
        of_shards
        and of_model
        and not (of_model.extends(of_shards) and of_model.splits_like(of_shards))
    ):
        raise InputError(
            f"the data in {shards} has another vocabulary than {model}; "
            "prepare it with that model as --tokenizer"
        )


def check_given_vocabulary(
    flag: str, given: Vocabulary, own: Vocabulary | None, owner: str
) -> None:
    if own and not given.splits_like(own):
        raise InputError(
            f"{flag} gives another vocabulary than the tokenizer of {owner}, so words would get "
            "other ids; leave the flag out"
        )


def _is_uncased(tokens: Sequence[str], path: Path) -> bool:
    """A cased vocabulary has capital letters by themselves, or many words with capitals."""
    words = [token for token in tokens if token[0] + token[-1] not in ("[]", "<>")]
    capitals = [word for word in words if word != word.lower()]
    if any(len(word) == 1 for word in capitals) or len(capitals) > 0.01 * len(words):
        return False
    if capitals:
        warn_once(
            f"{path} is taken as uncased, so no text gives its {abridged(capitals)}; if it is "
            f'cased, write {{"do_lower_case": false}} in a {SETTINGS_FILE} beside it'
        )
    return True


def _pipeline(model: models.Model, lowercase: bool, **unusual: Any) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, **unusual)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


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
