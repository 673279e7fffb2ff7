"""Checkpoints in older trainers' layouts, made from transformers' BERT."""

import re

import torch
import torch.nn.functional as F
import transformers
from conftest import CONFIGS
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, PADDED = 101, 104
_LETTER = {"weight": "W", "bias": "B"}
_DENSE_ACT = [(r"(intermediate|pooler|transform)\.dense\.", r"\1.dense_act.")]
SPELLINGS = {
    "nvidia": _DENSE_ACT,
    "gamma": [("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"), ("^", "module.")],
    "fused_mha": [
        (r"self\.([qkv])\w+\.", r"multi_head_attention.\1_"),
        (r"attention\.output\.dense\.", "attention.multi_head_attention.out_proj_"),
        (r"attention\.output\.LayerNorm", "attention.layer_norm"),
    ],
    "fmha": [
        (r"self\.([qkv])\w+\.(\w+)", lambda m: f"self.{_LETTER[m[2]]}{m[1]}"),
        (r"intermediate\.dense\.(\w+)", r"intermediate.dense.\g<1>1"),
        (r"(\d)\.output\.dense\.(\w+)", r"\1.intermediate.dense.\g<2>2"),
        (r"^bert\.", "bert_model_segment.bert."),
        (r"^cls\.", "heads_only_segment.cls."),
    ],
    "transformer_engine": [
        (r"attention\.output\.dense\.", "attention.proj_"),
        (r"attention\.output\.LayerNorm\.", "layernorm_mlp.layer_norm_"),
        (r"intermediate\.dense\.", "layernorm_mlp.fc1_"),
        (r"(\d)\.output\.dense\.", r"\1.layernorm_mlp.fc2_"),
    ],
}
MOMENTS = {
    "fused": ("exp_avg", "exp_avg_sq"),
    "bert_lamb": ("momentum", "velocity"),
    "bert_adam": ("next_m", "next_v"),
}


def source_model(seed=0):
    """Every weight is random, so that no two can be mistaken for each other."""
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=VOCABULARY, **CONFIGS["exact"])
    model = transformers.BertForPreTraining(config).eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10
    return model


def respelt(tensors, spelling):
    result = {}
    for name, tensor in tensors:
        if len(tensor) == VOCABULARY:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, PADDED - VOCABULARY), value=9)
        for pattern, replacement in SPELLINGS[spelling]:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor.detach()
    return result


def weights_of(model, spelling="nvidia"):
    weights = respelt(model.state_dict().items(), spelling)
    for name in [name for name in weights if re.search(r"\.[WB]q$", name)]:
        weights[f"{name}kv"] = torch.cat([weights[name[:-1] + part] for part in "qkv"])
    return weights


def checkpoint(model, updates, spelling="nvidia", optimizer="fused", fp16=False):
    """Each parameter's moments are its own values halved, and squared."""
    named = respelt(model.named_parameters(), spelling)
    plain = [name for name in named if re.search("bias|gamma|beta|LayerNorm", name)]
    groups = [[name for name in named if name not in plain], plain]
    counter = {"step": updates}
    if optimizer != "fused":
        groups = [[name] for name in named]
    first, second = MOMENTS[optimizer]
    state = {id(w): {first: w / 2, second: w**2} for w in named.values()}
    if optimizer != "fused":
        state = {key: moments | counter for key, moments in state.items()}
    param_groups = [
        {"params": [id(named[name]) for name in group]}
        | (counter if optimizer == "fused" else {"name": group[0]})
        for group in groups
    ]
    weights = weights_of(model, spelling)
    return {
        "model": {name: w.half().float() if fp16 else w for name, w in weights.items()},
        "optimizer": {"state": state, "param_groups": param_groups},
        "master params": [named[name] for group in groups for name in group],
        "files": [0, "corpus_training_0.hdf5"],
        "epoch": 0,
        "data_loader": DataLoader(TensorDataset(torch.zeros(3)), shuffle=True),
    }
