"""Any tokenizer that a `tokenizer.json` describes: WordPiece, BPE or Unigram."""

import codecs
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import regex
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from tokenizers.trainers import BpeTrainer

from codistill.data.tokenizer.vocabulary import (
    SETTINGS_FILE,
    SPECIAL_TOKENS,
    Vocabulary,
    read_settings,
)
from codistill.errors import InputError
from codistill.storage.files import read_json
from codistill.storage.local import write_json, write_text

_USUAL_SPELLINGS = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "cls_token": "<s>",
    "sep_token": "</s>",
    "mask_token": "<mask>",
}
# transformers' settings for BERT's normaliser, and what `tokenizers` calls them.
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# A part of a character decodes as U+FFFD. Scripts without spaces show no words to keep whole.
_IN_WORD = regex.compile(
    r"(?V1)[[\w\ufffd]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
)


@dataclass(frozen=True, kw_only=True)
class PretrainedTokenizer(Vocabulary):
    definition: str = field(repr=False)
    """What `tokenizer.json` holds, without any padding or truncation."""
    settings: dict[str, Any] = field(hash=False)
    """What `tokenizer_config.json` holds, with every special token named."""

    @classmethod
    def read(cls, path: Path, lowercase: bool | None = None) -> Self:
        """The settings beside the file overrule it, as they do in transformers."""
        names = path.with_name("special_tokens_map.json")
        settings = (read_json(names) if names.exists() else {}) | read_settings(path.parent)
        return cls._parsed(path.read_bytes(), json.dumps(settings), str(path), lowercase)

    @classmethod
    @lru_cache(4)  # A job asks several times, and a large tokenizer takes seconds.
    def _parsed(cls, data: bytes, settings: str, origin: str, lowercase: bool | None) -> Self:
        try:
            tokenizer = Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise InputError(f"{origin} is not a tokenizer.json: {error}") from error
        return cls.of(tokenizer, json.loads(settings), origin, lowercase)

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, settings: dict[str, Any], origin: str, lowercase: bool | None
    ) -> Self:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        settings = {k: v for k, v in settings.items() if not k.endswith(("_file", "_path", "_map"))}
        added = settings.pop("added_tokens_decoder", {})
        for _, token in sorted(added.items(), key=lambda item: int(item[0])):
            if tokenizer.token_to_id(token["content"]) is None:
                tokenizer.add_tokens([AddedToken(**token)])
        if isinstance(normalizer := tokenizer.normalizer, normalizers.BertNormalizer):
            settings |= {} if lowercase is None else {"do_lower_case": lowercase}
            for key, name in _BERT_SETTINGS.items():
                if settings.get(key) is not None:
                    setattr(normalizer, name, settings[key])
                settings[key] = getattr(normalizer, name)
        lowers = bool(normalizer and normalizer.normalize_str("A").strip(" ▁") == "a")
        if lowercase not in (None, lowers):
            flag = "--do_lower_case" if lowercase else "--no_do_lower_case"
            raise InputError(f"{origin} decides its own casing; leave {flag} out")
        ids = tokenizer.get_vocab()
        special = _special_tokens(tokenizer, settings, origin)
        if not tokenizer.num_special_tokens_to_add(False):
            tokenizer.post_processor = _framing(tokenizer, special)
        tokens = [""] * (max(ids.values()) + 1)
        for token, number in ids.items():
            tokens[number] = token
        settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings | special
        return cls(tuple(tokens), lowers, definition=tokenizer.to_str(), settings=settings)

    @classmethod
    def train_bpe(cls, sentences: Callable[[], Iterable[str]], size: int, lowercase: bool) -> Self:
        """Byte-level BPE. Ties break by id, so the same text always gives the same tokenizer."""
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
        return cls.of(tokenizer, {}, "the new tokenizer", None)

    @property
    def special_tokens(self) -> dict[str, str]:
        return {role: self.settings[role] for role in SPECIAL_TOKENS if self.settings.get(role)}

    @cached_property
    def reserved_ids(self) -> list[int]:
        added = self.model_tokenizer().get_added_tokens_decoder()
        return sorted({*self.special_ids.values(), *(n for n in added if added[n].special)})

    def word_parts(self) -> tuple[np.ndarray, np.ndarray]:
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
        values = json.loads(self.definition) | {"post_processor": None}
        for token in values["added_tokens"]:  # All but the five special tokens keep their ids.
            token["special"] = token["id"] in self.special_ids.values()
        tokenizer = Tokenizer.from_str(json.dumps(values))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def model_tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self.definition)

    def export(self, folder: Path, max_length: int, token_types: bool) -> None:
        inputs = ["input_ids", *["token_type_ids"] * token_types, "attention_mask"]
        self.write(folder, model_input_names=inputs, model_max_length=max_length)

    def write(self, folder: Path, **settings: object) -> None:
        write_json(folder / SETTINGS_FILE, self.settings | settings)
        write_text(folder / "tokenizer.json", self.definition)
        if self.is_wordpiece and all(self.tokens):  # Older tools read only this.
            write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))

    @property
    def is_wordpiece(self) -> bool:
        return isinstance(self.model_tokenizer().model, models.WordPiece)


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


def _framing(tokenizer: Tokenizer, special: dict[str, str]) -> processors.PostProcessor:
    ids = tokenizer.get_vocab()
    sep, cls = ((special[role], ids[special[role]]) for role in ("sep_token", "cls_token"))
    return processors.BertProcessing(sep, cls)
