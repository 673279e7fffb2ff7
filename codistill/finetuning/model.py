"""An encoder with a head for a task, and its export to transformers."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from codistill.checkpoint.huggingface import write_folder
from codistill.checkpoint.loading import SavedModel
from codistill.checkpoint.names import to_transformers
from codistill.data.tokenizer.vocabulary import Vocabulary
from codistill.errors import InputError
from codistill.finetuning.heads import head_for
from codistill.finetuning.own_head import own_labels, unusual_head
from codistill.finetuning.tasks import Task
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch
from codistill.models.build import build_meta_model
from codistill.models.config import BertConfig
from codistill.models.fallback_config import quiet_transformers
from codistill.ops import ops_for

_PROBLEMS = {"regression": "regression", "classification": "single_label_classification"}
_TOKEN_ROLES = {"pad": "pad", "bos": "cls", "cls": "cls", "eos": "sep", "sep": "sep"}


def build_task_model(saved: SavedModel, task: Task) -> "TaskModel":
    """The layers that `saved` lacks are drawn from torch's generator."""
    return (_Unpadded if saved.config.unpadded else _Padded)(saved, task)


class TaskModel(nn.Module):
    """Calling it on a `Batch` gives a row of logits for each sequence, or each marked token."""

    def __init__(self, saved: SavedModel, task: Task) -> None:
        super().__init__()
        self.config, self.kind = saved.config, task.kind
        unit = "Token" if task.kind == "tagging" else "Sequence"
        self.architecture = saved.config.class_for(f"For{unit}Classification")
        self.label_names = task.label_names
        """For each class, the task's name for it."""
        self.outputs = task.label_names
        """For each output, the model's name for it."""
        self.settings: dict[str, Any] = {"problem_type": _PROBLEMS.get(task.kind)}
        self.goes_on = saved.task_head is not None
        """Whether the head was trained before."""
        if saved.task_head:
            self.label_names, self.outputs = own_labels(saved, task), saved.task_head.labels
            self.settings = saved.source_files.other_keys(saved.config)

    def forward(self, batch: Batch) -> Tensor:
        logits = self.logits(batch)
        # A cross-encoder's one output is the log-odds of the label 1.
        return F.pad(logits, (len(self.label_names) - len(self.outputs), 0))

    def logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """The weights under transformers' names."""
        raise NotImplementedError

    def only_tokens(self, tokens: Tensor) -> AbstractContextManager[None]:
        """Inside this context, the model is given no other tokens."""
        return nullcontext()

    def _linears(self) -> dict[str, nn.Linear]:
        return {name: m for name, m in self.named_modules() if isinstance(m, nn.Linear)}

    def _classifier(self) -> nn.Linear:
        return [m for m in self._linears().values() if m.out_features == len(self.outputs)][-1]

    def hidden_matrices(self) -> list[str]:
        """The weights that map hidden states to hidden states."""
        last = self._classifier()
        return [f"{name}.weight" for name, layer in self._linears().items() if layer is not last]

    @torch.no_grad()
    def rescale(self, factor: float, shift: float) -> None:
        """Change a regression's output from `y` to `y × factor + shift`."""
        last = self._classifier()
        last.weight.mul_(factor)
        last.bias.mul_(factor).add_(shift)

    def export(self, folder: Path, vocabulary: Vocabulary, max_length: int) -> None:
        """Write what transformers' classes for sequence or token classification load."""
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors().items()}
        special = vocabulary.special_ids
        ids = {f"{key}_token_id": special.get(role) for key, role in _TOKEN_ROLES.items()}
        task = {
            "architectures": [self.architecture],
            "id2label": dict(enumerate(self.outputs)),
            "label2id": {name: at for at, name in enumerate(self.outputs)},
        }
        config = {**ids, **self.config.to_json(), **self.settings, **task}
        config.pop("num_labels", None)  # An earlier task's would override the names.
        write_folder(folder, tensors, config)
        vocabulary.export(folder, max_length, bool(self.config.token_types))


class _Unpadded(TaskModel):
    def __init__(self, saved: SavedModel, task: Task) -> None:
        super().__init__(saved, task)
        config, weights = saved.config, saved.weights
        # Nothing in masked-LM pretraining teaches the first token to sum up the others.
        pooling = self.settings.get("classifier_pooling", "cls") if self.goes_on else "mean"
        self.spec = spec = head_for(config, task.kind == "tagging", pooling)
        self.encoder = _bare_encoder(config, saved.fitted(config))
        self.settings |= spec.settings

        width = config.hidden_size
        self.head = nn.ModuleDict({"classifier": nn.Linear(width, len(self.outputs))})
        if "dense" in spec.names:
            self.head["dense"] = nn.Linear(width, width, spec.dense_bias)
        if "norm" in spec.names:
            like: Any = self.encoder.embedding_norm
            self.head["norm"] = nn.LayerNorm(width, like.eps, bias=like.bias is not None)
        for name, parameter in self.head.named_parameters():
            layer, leaf = name.split(".")
            start = weights.get(f"{spec.pretrained.get(layer, spec.names[layer])}.{leaf}")
            if start is not None and start.shape == parameter.shape:
                parameter.data.copy_(start)
            elif self.goes_on:
                raise unusual_head(saved)
            elif parameter.ndim > 1:
                nn.init.normal_(parameter, std=config.initializer_range)
            elif leaf == "bias":
                nn.init.zeros_(parameter)

    def _classifier(self) -> Any:
        return self.head["classifier"]

    def logits(self, batch: Batch) -> Tensor:
        ops = ops_for(x := self._pooled(batch))
        x = ops.dropout(x, self.spec.input_dropout * self.training)
        if "dense" in self.head:
            x = self.spec.activation(self.head["dense"](x))
        if "norm" in self.head:
            x = self.head["norm"](x)
        with torch.autocast(x.device.type, enabled=False):  # Rounded scores would tie.
            return self.head["classifier"](
                ops.dropout(x.float(), self.spec.dropout * self.training)
            )

    def _pooled(self, batch: Batch) -> Tensor:
        if not self.spec.mean_pooling:
            states = self.encoder.final_states(batch)
            return states[batch.sequences :] if self.kind == "tagging" else states
        states = self.encoder.final_states(batch.at_all_tokens()).float()
        sequence = (batch.positions == 0).cumsum(0) - 1
        sums = states.new_zeros(batch.sequences, states.shape[1]).index_add(0, sequence, states)
        return sums / batch.cu_seqlens.diff()[:, None]

    @contextmanager
    def only_tokens(self, tokens: Tensor) -> Iterator[None]:
        """The other rows would get no gradient, yet updating them is most of a small step."""
        words, whole = self.encoder.words, self.encoder.words.weight
        words.weight = nn.Parameter(whole.data[tokens])
        self.encoder.vocab_embedding = _SomeTokens(tokens, len(whole))
        try:
            yield
        finally:
            whole.data.index_copy_(0, tokens, words.weight.data)
            words.weight, self.encoder.vocab_embedding = whole, VocabEmbedding()

    def tensors(self) -> dict[str, Tensor]:
        tensors = to_transformers(self.encoder.state_dict(), self.config)
        for name, tensor in self.head.state_dict().items():
            layer, leaf = name.split(".")
            tensors[f"{self.spec.names[layer]}.{leaf}"] = tensor
        return tensors


class _Padded(TaskModel):
    """A family for which we have no layers runs in transformers' own class for the task."""

    def __init__(self, saved: SavedModel, task: Task) -> None:
        super().__init__(saved, task)
        config: Any = saved.config
        settings = config.network_config()
        settings.num_labels = len(self.outputs)
        own = to_transformers(saved.fitted(config) | saved.left_over(config), config)
        with quiet_transformers() as transformers:
            if not hasattr(transformers, self.architecture):
                raise InputError(f"transformers has no {self.architecture} to fine-tune")
            self.network, found = getattr(transformers, self.architecture).from_pretrained(
                None,
                config=settings,
                state_dict=own,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        if self.goes_on and (found["missing_keys"] or found["mismatched_keys"]):
            raise unusual_head(saved)
        self.network.train()

    def logits(self, batch: Batch) -> Tensor:
        slots, shape = batch.slots, (batch.sequences, batch.max_length)
        values = {"input_ids": batch.input_ids, "attention_mask": torch.ones_like(slots)}
        values |= {"token_type_ids": batch.segment_ids} if self.config.token_types else {}
        fillers = {"input_ids": getattr(self.network.config, "pad_token_id", None) or 0}
        inputs = {
            name: slots.new_full(shape, fillers.get(name, 0)).put_(slots, value)
            for name, value in values.items()
        }
        logits = self.network(**inputs, return_dict=True).logits.float()
        if self.kind != "tagging":
            return logits
        marked = slots.index_select(0, batch.outputs[batch.sequences :])
        return logits[:, : batch.max_length].flatten(0, 1).index_select(0, marked)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}


class _SomeTokens(VocabEmbedding):
    def __init__(self, tokens: Tensor, vocab_size: int) -> None:
        rows = torch.arange(len(tokens), device=tokens.device)
        self.rows = tokens.new_zeros(vocab_size).index_copy(0, tokens, rows)

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        return super().embed(self.rows[tokens], table)


def _bare_encoder(config: BertConfig, weights: Mapping[str, Tensor]) -> Bert:
    """A copy without the pretraining heads."""
    encoder = build_meta_model(config)
    for head in encoder.heads:
        encoder.remove_head(head)
    own = {name: weights[name].to(torch.float32, copy=True) for name in encoder.state_dict()}
    encoder.load_state_dict(own, assign=True)
    return encoder
