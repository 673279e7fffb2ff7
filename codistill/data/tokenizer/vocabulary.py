"""A tokenizer, with its tokens and their roles: WordPiece, BPE or Unigram."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex
from tokenizers import Tokenizer, models, processors

from codistill.errors import InputError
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
AS_DEFINED = "PreTrainedTokenizerFast"
"""The class with which transformers takes a tokenizer.json as it is."""
_LIKE_ROBERTA = ("Roberta", "XLMRoberta", "Camembert")
_USUAL_SPELLINGS = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
}
# A part of a character decodes as U+FFFD. Scripts without spaces show no words to keep whole.
_IN_WORD = regex.compile(
    r"(?V1)[[\w\ufffd]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...] = field(repr=False)
    lowercase: bool
    """Whether text is lower-cased before it is split."""
    definition: str = field(repr=False)
    """What `tokenizer.json` holds, without any padding, truncation or dropout."""
    settings: dict[str, Any] = field(hash=False)
    """What `tokenizer_config.json` holds, with every special token named."""

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, settings: dict[str, Any], origin: str, listed: Sequence[str] = ()
    ) -> Self:
        """A vocab.txt may have `listed` a token twice, which `tokenizer` does not remember."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
        ids, special = tokenizer.get_vocab(), _special_tokens(tokenizer, settings, origin)
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        tokenizer.add_special_tokens([token for token in special.values() if token not in added])
        if not tokenizer.num_special_tokens_to_add(False):
            last, first = ((special[key], ids[special[key]]) for key in ("sep_token", "cls_token"))
            if settings.get("tokenizer_class", "").startswith(_LIKE_ROBERTA):
                spaced = bool(settings.get("add_prefix_space"))
                tokenizer.post_processor = processors.RobertaProcessing(last, first, True, spaced)
            else:
                tokenizer.post_processor = processors.BertProcessing(last, first)
        tokens = [*listed, *[""] * (max(ids.values()) + 1 - len(listed))]
        for token in sorted(ids):  # Two may share an id, and their order varies from run to run.
            tokens[ids[token]] = token
        normalizer = tokenizer.normalizer
        lowers = bool(normalizer and normalizer.normalize_str("A").strip(" ▁") == "a")
        settings = {"tokenizer_class": AS_DEFINED} | settings | special
        return cls(tuple(tokens), lowers, tokenizer.to_str(), settings)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def special_tokens(self) -> dict[str, str]:
        return {role: self.settings[role] for role in SPECIAL_TOKENS if self.settings.get(role)}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """By role: "pad", "cls", "sep", "mask" and, if there is one, "unk"."""
        return {role.removesuffix("_token"): self.ids[t] for role, t in self.special_tokens.items()}

    @cached_property
    def reserved_ids(self) -> list[int]:
        """The tokens that never stand in for a masked one."""
        added = self._tokenizer.get_added_tokens_decoder()
        return sorted({*self.special_ids.values(), *(n for n in added if added[n].special)})

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self._tokenizer.model, models.WordPiece)

    @property
    def is_plain(self) -> bool:
        """Whether it is BERT's own with no words added, so that a vocab.txt says all of it."""
        added = self._tokenizer.get_added_tokens_decoder().keys()
        is_bert = self.settings["tokenizer_class"] == "BertTokenizer" and self.is_wordpiece
        return is_bert and added <= set(self.special_ids.values()) and all(self.tokens)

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
        tokenizer = self.model_tokenizer()
        if isinstance(tokenizer.model, models.WordPiece):
            prefix = tokenizer.model.continuing_subword_prefix
            return np.char.startswith(self.tokens, prefix), np.ones(len(self), bool)
        # Decoded alone, a token may lose the space before it.
        first = self.special_ids["mask"]
        pairs = [[first, number] for number in range(len(self))]
        skip = len(self.decode([first]))
        texts = [text[skip:] for text in tokenizer.decode_batch(pairs, skip_special_tokens=False)]
        continues = [bool(_IN_WORD.match(text[:1])) for text in texts]
        open_ended = [text == " " or bool(_IN_WORD.match(text[-1:])) for text in texts]
        return np.array(continues), np.array(open_ended)

    def decode(self, ids: Sequence[int]) -> str:
        return self.model_tokenizer().decode(ids, skip_special_tokens=False)

    def text_tokenizer(self) -> Tokenizer:
        """For raw text: it adds no special tokens, and reads "[MASK]" as ordinary characters."""
        values = json.loads(self.definition) | {"post_processor": None}
        for token in values["added_tokens"]:  # All but the five special tokens keep their ids.
            token["special"] = token["id"] in self.special_ids.values()
        tokenizer = Tokenizer.from_str(json.dumps(values))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def model_tokenizer(self) -> Tokenizer:
        """For prompts: it knows the special tokens, and adds [CLS] and [SEP]."""
        self._tokenizer.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.definition)

    def export(self, folder: Path, max_length: int, token_types: bool) -> None:
        """Write what `AutoTokenizer` loads, for a model that takes token types or does not."""
        inputs = ["input_ids", *["token_type_ids"] * token_types, "attention_mask"]
        kind = {"tokenizer_class": AS_DEFINED} if self.is_plain and not token_types else {}
        self.write(folder, model_input_names=inputs, model_max_length=max_length, **kind)

    def write(self, folder: Path, **settings: object) -> None:
        write_json(folder / SETTINGS_FILE, self.settings | settings)
        if settings or not self.is_plain:
            write_text(folder / "tokenizer.json", self.definition)
        if self.is_wordpiece and all(self.tokens):
            write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))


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


def _special_tokens(tokenizer: Tokenizer, settings: dict[str, Any], origin: str) -> dict[str, str]:
    """By role. What the tokenizer puts around a text wins, then its settings, then custom."""
    frame = tokenizer.encode("").tokens
    if len(frame) not in (0, 2):
        raise InputError(
            f"{origin} puts {' '.join(frame)} around a text; expected one token before it and "
            "one after it, such as [CLS] and [SEP]"
        )
    known: dict[str, Any] = dict(zip(("cls_token", "sep_token"), frame, strict=False))
    known["unk_token"] = getattr(tokenizer.model, "unk_token", None)
    found = {}
    for role, other in zip(SPECIAL_TOKENS, ("", "", "bos_token", "eos_token", ""), strict=True):
        stated = (settings.get(key) for key in (role, other))
        named = (each["content"] if isinstance(each, dict) else each for each in stated)
        for token in (known.get(role), *named, SPECIAL_TOKENS[role], _USUAL_SPELLINGS[role]):
            if isinstance(token, str) and tokenizer.token_to_id(token) is not None:
                found[role] = token
                break
    if missing := [role for role in SPECIAL_TOKENS if role not in {*found, "unk_token"}]:
        raise InputError(
            f"{origin} has no {', '.join(missing)}, which a masked LM needs; add each to the "
            f"tokenizer, and name it in {SETTINGS_FILE}"
        )
    return found
