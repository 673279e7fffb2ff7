"""An encoder with a head for a task, built and named as transformers has it for each family."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from codistill.checkpoint.huggingface import match_weights
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.names import to_transformers
from codistill.data.vocabulary import Vocabulary
from codistill.eval.tasks import Task
from codistill.models.activations import ACTIVATIONS
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch
from codistill.models.build import build_meta_model
from codistill.models.config import BertConfig, limits_of
from codistill.models.dropout import dropout
from codistill.utils.errors import InputError
from codistill.utils.storage import atomic, write_json


@dataclass(frozen=True)
class Head:
    """Pooling, an optional dense layer with its activation and norm, dropout, and a classifier."""

    names: Mapping[str, str]
    """transformers' name for each of the layers that it has: dense, norm and classifier."""
    dropout: float
    activation: Callable[[Tensor], Tensor] = torch.tanh
    pretrained: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The pretraining heads' layers from which these start, if the saved model has them."""
    dense_bias: bool = True
    mean_pooling: bool = False
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What transformers' config needs, to build the same head."""


def _linear_head(rate: float) -> Head:
    return Head({"classifier": "classifier"}, rate)


def _bert_head(config: Any, tagging: bool) -> Head:
    if tagging:
        return _linear_head(config.hidden_dropout_prob)
    names = {"dense": "bert.pooler.dense", "classifier": "classifier"}
    return Head(names, config.hidden_dropout_prob, pretrained={"dense": "pooler"})


def _modernbert_head(config: Any, tagging: bool) -> Head:
    # Nothing in masked-LM pretraining teaches the first token to sum up the others.
    return Head(
        {"dense": "head.dense", "norm": "head.norm", "classifier": "classifier"},
        0.0,
        ACTIVATIONS[config.classifier_activation],
        pretrained={"dense": "mlm.dense", "norm": "mlm.norm"},
        dense_bias=config.classifier_bias,
        mean_pooling=not tagging,
        settings={"classifier_pooling": "mean"},
    )


HEADS: dict[str, tuple[str, Callable[[Any, bool], Head]]] = {
    "bert": ("Bert", _bert_head),
    "modernbert": ("ModernBert", _modernbert_head),
}
"""By model type: how transformers' class names start, and the head for sequences or for tags."""


def has_token_types(config: BertConfig) -> bool:
    return (limits_of(config).segments or 1) > 1


class TaskModel(nn.Module):
    """Calling it on a `Batch` gives a row of logits for each sequence, or each marked token.

    The layers that `saved` lacks are drawn from torch's generator.
    """

    def __init__(self, saved: SavedModel, task: Task) -> None:
        super().__init__()
        self.config, self.kind, self.label_names = saved.config, task.kind, task.label_names
        if saved.config.model_type not in HEADS:
            raise InputError(
                f"{saved.origin} is a {saved.config.model_type} model, and only "
                f"{', '.join(HEADS)} can be fine-tuned here; use transformers' Trainer for it"
            )
        self.family, build_head = HEADS[saved.config.model_type]
        self.spec = spec = build_head(saved.config, task.kind == "tagging")
        weights = match_weights(saved.weights, saved.config, saved.origin)[0]
        self.encoder = _bare_encoder(saved.config, weights)

        width = saved.config.hidden_size
        self.head = nn.ModuleDict({"classifier": nn.Linear(width, len(task.label_names))})
        if "dense" in spec.names:
            self.head["dense"] = nn.Linear(width, width, spec.dense_bias)
        if "norm" in spec.names:
            like: Any = self.encoder.embedding_norm
            self.head["norm"] = nn.LayerNorm(width, like.eps, bias=like.bias is not None)
        for name, parameter in self.head.named_parameters():
            layer, leaf = name.split(".")
            if (start := weights.get(f"{spec.pretrained.get(layer)}.{leaf}")) is not None:
                parameter.data.copy_(start)
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=saved.config.initializer_range)
            elif leaf == "bias":
                nn.init.zeros_(parameter)

    def forward(self, batch: Batch) -> Tensor:
        x = self._pooled(batch)
        if "dense" in self.head:
            x = self.spec.activation(self.head["dense"](x))
        if "norm" in self.head:
            x = self.head["norm"](x)
        with torch.autocast(x.device.type, enabled=False):  # Rounded scores would tie.
            return self.head["classifier"](dropout(x.float(), self.spec.dropout, self.training))

    def _pooled(self, batch: Batch) -> Tensor:
        if not self.spec.mean_pooling:
            states = self.encoder.final_states(batch)
            return states[batch.sequences :] if self.kind == "tagging" else states
        every = torch.arange(len(batch.input_ids), device=batch.input_ids.device)
        states = self.encoder.final_states(dataclasses.replace(batch, outputs=every)).float()
        sequence = (batch.positions == 0).cumsum(0) - 1
        sums = states.new_zeros(batch.sequences, states.shape[1]).index_add(0, sequence, states)
        return sums / batch.cu_seqlens.diff()[:, None]

    @torch.no_grad()
    def rescale(self, factor: float, shift: float) -> None:
        """Change the outputs from `y` to `y × factor + shift`."""
        classifier: Any = self.head["classifier"]
        classifier.weight.mul_(factor)
        classifier.bias.mul_(factor).add_(shift)

    @contextmanager
    def only_tokens(self, tokens: Tensor) -> Iterator[None]:
        """Inside, the embedding table has the rows of `tokens` alone.

        The others would get no gradient, yet updating them is most of a small model's step.
        """
        words, whole = self.encoder.words, self.encoder.words.weight
        words.weight = nn.Parameter(whole.data[tokens])
        self.encoder.vocab_embedding = _SomeTokens(tokens, len(whole))
        try:
            yield
        finally:
            whole.data[tokens] = words.weight.data
            words.weight, self.encoder.vocab_embedding = whole, VocabEmbedding()

    def export(self, folder: Path, vocabulary: Vocabulary, max_length: int) -> None:
        """Write what transformers' classes for sequence or token classification load."""
        tensors = to_transformers(self.encoder.state_dict(), self.config)
        for name, tensor in self.head.state_dict().items():
            layer, leaf = name.split(".")
            tensors[f"{self.spec.names[layer]}.{leaf}"] = tensor
        with atomic(folder / "model.safetensors") as scratch:
            save_file({k: v.cpu() for k, v in tensors.items()}, scratch, metadata={"format": "pt"})
        unit = "Token" if self.kind == "tagging" else "Sequence"
        problem = {"regression": "regression", "classification": "single_label_classification"}
        roles = {"pad": "pad", "bos": "cls", "cls": "cls", "eos": "sep", "sep": "sep"}
        settings = {
            "architectures": [f"{self.family}For{unit}Classification"],
            "id2label": dict(enumerate(self.label_names)),
            "label2id": {name: at for at, name in enumerate(self.label_names)},
            "problem_type": problem.get(self.kind),
            **{f"{key}_token_id": vocabulary.special_ids[role] for key, role in roles.items()},
        }
        write_json(
            folder / "config.json", {**self.config.to_json(), **self.spec.settings} | settings
        )
        vocabulary.export(folder, max_length, has_token_types(self.config))


class _SomeTokens(VocabEmbedding):
    def __init__(self, tokens: Tensor, vocab_size: int) -> None:
        rows = torch.arange(len(tokens), device=tokens.device)
        self.rows = tokens.new_zeros(vocab_size).index_copy(0, tokens, rows)

    def embed(self, tokens: Tensor, table: Tensor, sparse: bool) -> Tensor:
        return F.embedding(self.rows[tokens], table)


def _bare_encoder(config: BertConfig, weights: Mapping[str, Tensor]) -> Bert:
    """A copy without the pretraining heads."""
    encoder = build_meta_model(config)
    for name in ("mlm", "nsp", "pooler"):
        setattr(encoder, name, None)
    own = {name: weights[name].to(torch.float32, copy=True) for name in encoder.state_dict()}
    encoder.load_state_dict(own, assign=True)
    return encoder
