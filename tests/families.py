"""Tiny random models of each family, as transformers builds and saves them."""

import torch
import transformers
from conftest import CLASSIC, NO_DROPOUT

from codistill.data.tokenizer.finding import find_vocabulary

_USUAL = CLASSIC | NO_DROPOUT
_OFFSET = _USUAL | {"pad_token_id": 0, "type_vocab_size": 1}
FAST = {
    "bert": _USUAL,
    "roberta": _OFFSET,
    "xlm-roberta": _OFFSET | {"pad_token_id": 1, "hidden_act": "relu"},
    "camembert": _OFFSET | {"type_vocab_size": 2},
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32, "activation": "relu"}
    | {"dropout": 0.0, "attention_dropout": 0.0, "max_position_embeddings": 48}
    | {"initializer_range": 0.1},
    "modernbert": CLASSIC
    | {"local_attention": 8, "pad_token_id": 0}
    | {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")},
}
SLOW = {
    "mpnet": _USUAL,
    "deberta-v2": _USUAL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "albert": _USUAL | {"embedding_size": 8},
    "electra": _USUAL | {"embedding_size": 8},
    "big_bird": _USUAL | {"attention_type": "original_full", "sep_token_id": 3},
}


def network(model_type, head=True, seed=0, **changes):
    """`head` may name the end of a class, such as "SequenceClassification"."""
    values = (FAST | SLOW)[model_type] | {"vocab_size": 101} | changes
    name = {True: "ForMaskedLM", False: ""}.get(head, f"For{head}")
    kind = getattr(transformers, f"AutoModel{name}")
    torch.manual_seed(seed)
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **values))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save(model, folder, shards=None):
    """With the vocabulary of any `shards`."""
    model.save_pretrained(folder)
    if shards:
        find_vocabulary(shards).write(folder)
    return folder


def inputs(model, rows):
    """The keywords with which a user would call `model` on these rows."""
    tokens, segments, lengths = (torch.tensor(array).long() for array in rows[:3])
    real = torch.arange(tokens.shape[1]) < lengths[:, None]
    typed = {"token_type_ids": segments} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
    return {"input_ids": tokens, "attention_mask": real.long(), **typed}


def states(model, rows):
    """The encoder's last hidden states at the real tokens."""
    given = inputs(model, rows)
    return model.base_model(**given).last_hidden_state[given["attention_mask"].bool()]
