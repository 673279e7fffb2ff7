"""Any other masked language model, run by transformers itself on padded rows."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from codistill.errors import InputError, abridged
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch
from codistill.models.fallback_config import FallbackConfig, quiet_transformers

PREFIX = "network."
_NEVER_READ = (r"\.position_ids$", r"\.token_type_ids$")


class FallbackBert(Bert):
    """Its logits are whole tensors, and it has no layers that we could shard or compile."""

    config: FallbackConfig
    heads: tuple[str, ...] = ("mlm",)

    def __init__(self, config: FallbackConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList()
        task, kind, settings = config.task, config.network_class, config.network_config()
        with quiet_transformers() as transformers:
            if task and task.kind != "embedding":  # It runs in transformers' class for the task.
                name = config.class_for(task.purpose)
                if not hasattr(transformers, name):
                    raise InputError(f"transformers has no {name}")
                kind, settings.num_labels = getattr(transformers, name), task.outputs
                self.heads = ("task",)
            self.network = kind(settings)
        if task and task.kind == "embedding":
            self.take_task()
        self._aliases = {PREFIX + name for name in _aliases(self.network)}
        self.register_state_dict_post_hook(_drop_aliases)
        self.register_load_state_dict_post_hook(_excuse_aliases)

    def forward(self, batch: Batch, states: bool = False) -> dict[str, Any]:
        outputs: dict[str, Tensor] = {}
        task = self.config.task

        def keep_outputs(encoder: nn.Module, arguments: Any, result: Any) -> None:
            """A head treats each token alone, so it is spared those that no loss reads."""
            x = _unpadded(result.last_hidden_state, batch)
            outputs.update({"states": x} if states else {})
            if not task:
                result.last_hidden_state = x.index_select(0, batch.outputs)[None]

        if self.checkpoint_activations and not self.network.is_gradient_checkpointing:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        if self.checkpoint_activations and not self.training:  # A student may have no dropout.
            for module in self.network.modules():
                if getattr(module, "gradient_checkpointing", False):
                    module.training = torch.is_grad_enabled()
        if self.task:
            x = self.final_states(batch.at_all_tokens())
            return ({"states": x} if states else {}) | {"task": self.task(x, batch, True)}
        with self.network.base_model.register_forward_hook(keep_outputs):
            logits = self.network(**self._padded(batch)).logits
        if task:
            return outputs | {"task": _unpadded(logits, batch) if task.kind == "tags" else logits}
        return outputs | {"mlm": logits[0, batch.sequences :]}

    def final_states(self, batch: Batch) -> Tensor:
        x = self.network.base_model(**self._padded(batch)).last_hidden_state
        return _unpadded(x, batch).index_select(0, batch.outputs)

    def _padded(self, batch: Batch) -> dict[str, Any]:
        slots, shape = batch.slots, (batch.sequences, batch.max_length)

        def padded(values: Tensor, filler: int = 0) -> Tensor:
            blank = values.new_full((shape[0] * shape[1],), filler)
            return blank.index_copy(0, slots, values).view(shape)

        pad = getattr(self.network.config, "pad_token_id", None) or 0
        inputs = {
            "input_ids": padded(batch.input_ids, pad),
            "attention_mask": padded(torch.ones_like(batch.input_ids)),
        }
        if self.config.token_types:
            inputs["token_type_ids"] = padded(batch.segment_ids)
        taken = inspect.signature(self.network.forward).parameters
        return {name: inputs[name] for name in inputs if name in taken} | {"return_dict": True}

    def head_of(self, name: str) -> str | None:
        in_encoder = name.startswith(f"{PREFIX}{self.network.base_model_prefix}.")
        if self.config.task:
            return None if in_encoder and ".pooler." not in name else "task"
        if ".pooler." in name:  # Some encoders build one, though a masked LM never reads it.
            return "nsp"
        return None if in_encoder else "mlm"

    def remove_head(self, head: str) -> None:
        self.heads, encoder = (), self.network.base_model
        for name in [name for name, part in self.network.named_children() if part is not encoder]:
            setattr(self.network, name, None)

    @property
    def word_table(self) -> Tensor:
        return self.network.base_model.get_input_embeddings().weight

    def use_vocab_embedding(self, vocab_embedding: VocabEmbedding) -> None:
        """Its tables stay whole."""


def from_checkpoint(weights: Mapping[str, Tensor], config: FallbackConfig) -> dict[str, Tensor]:
    """Name the weights as `FallbackBert` does. transformers knows each model's older names."""
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        network, found = config.network_class.from_pretrained(
            None,
            config=config.network_config(),
            state_dict=dict(weights),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if misfits := sorted(name for name, *_ in found["mismatched_keys"]):
        raise InputError(f"{abridged(misfits)} should have another shape")
    absent = {*found["missing_keys"], *_aliases(network)}
    loaded = network.state_dict()
    ours = {PREFIX + name: tensor for name, tensor in loaded.items() if name not in absent}
    # transformers does not report all that it leaves out.
    unreported = "|".join([*(network._keys_to_ignore_on_load_unexpected or ()), *_NEVER_READ])
    left = {*found["unexpected_keys"], *(name for name in weights if re.search(unreported, name))}
    return ours | {name: weights[name] for name in weights if name in left - loaded.keys()}


def to_checkpoint(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(PREFIX): t.contiguous().clone() for name, t in weights.items()}


def _unpadded(x: Tensor, batch: Batch) -> Tensor:
    return x[:, : batch.max_length].flatten(0, 1).index_select(0, batch.slots)


def _aliases(network: Any) -> set[str]:
    """The further names of tied parameters. A snapshot holds each once, under the encoder's."""
    every = list(network.named_parameters(remove_duplicate=False))
    encoders = network.base_model.named_parameters(network.base_model_prefix)
    kept = {weight: name for name, weight in (*reversed(every), *encoders)}
    return {name for name, weight in every if kept[weight] != name}


def _drop_aliases(model: FallbackBert, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in model._aliases:
        state.pop(prefix + name, None)


def _excuse_aliases(model: FallbackBert, keys: Any) -> None:
    keys.missing_keys[:] = [name for name in keys.missing_keys if name not in model._aliases]
