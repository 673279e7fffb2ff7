"""What transformers' classes make of a tokenizer's files, for the families that we run without it.

Such a class takes only the tokens from a tokenizer.json, and builds the rest from its settings.
"""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from codistill.data.tokenizer.vocabulary import AS_DEFINED, Vocabulary

Settings = dict[str, Any]

BERT = "BertTokenizer"
BERT_SETTINGS = ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
CLASS_OF_MODEL = {
    "bert": BERT,
    "distilbert": BERT,
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
    "modernbert": AS_DEFINED,
}
KINDS: dict[str, type] = {
    **{f"{name}Tokenizer": models.WordPiece for name in ("Bert", "DistilBert", "Electra")},
    **{f"{name}Tokenizer": models.Unigram for name in ("XLMRoberta", "Camembert")},
    "RobertaTokenizer": models.BPE,
    **dict.fromkeys(("PreTrainedTokenizer", "TokenizersBackend"), models.Model),
}
"""The kind of tokenizer that each class takes. Its name may also end in Fast."""


def wordpiece(tokens: Sequence[str], **settings: Any) -> Vocabulary:
    """BERT's tokenizer for a list of tokens."""
    tokenizer = bert_tokenizer({token: at for at, token in enumerate(tokens)}, settings)
    return Vocabulary.of(tokenizer, settings | {"tokenizer_class": BERT}, "the vocabulary", tokens)


def bert_tokenizer(ids: dict[str, int], settings: Settings) -> Tokenizer:
    unknown = settings.get("unk_token") or "[UNK]"
    unknown = unknown["content"] if isinstance(unknown, dict) else unknown
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars") is not False,
        strip_accents=settings.get("strip_accents"),
        lowercase=settings["do_lower_case"],
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def rebuilt(stored: Tokenizer, settings: Settings) -> Tokenizer:
    """Without added tokens, and without those that go around a text."""
    if isinstance(stored.model, models.WordPiece):
        return bert_tokenizer(stored.get_vocab(with_added_tokens=False), settings)
    tokenizer = Tokenizer(stored.model)
    if isinstance(stored.model, models.BPE):
        tokenizer.model.unk_token = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer
    steps: Any = stored.normalizer
    for step in steps if isinstance(stored.normalizer, normalizers.Sequence) else [steps]:
        if isinstance(step, normalizers.Precompiled):
            tokenizer.normalizer = step
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer
