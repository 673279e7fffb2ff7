"""What the encoders share: the stack of layers and the masked-LM head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from codistill.losses import LazyLogits
from codistill.models.batch import Batch
from codistill.models.config import BertConfig
from codistill.models.modules import Linear
from codistill.models.task import TaskHead
from codistill.ops import ops_for


class Layer(nn.Module):
    """An encoder layer. It may leave its last update unadded, for the next layer's norm to add.

    A layer can be split from outside, by heads and by feed-forward columns. For that, each of its
    halves begins by calling an identity (`attention.input`, `mlp_input`) and ends by calling a
    linear module (`attention.out`, `down`). Between those, its sizes come from its weights and
    from `attention.heads`, never from the config.
    """

    def forward(
        self,
        x: Tensor,
        update: Tensor | None,
        batch: Batch,
        keep: Tensor | None,
        rotations: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """`x` is `[tokens, width]`. With `keep`, return only those rows."""
        raise NotImplementedError


class VocabEmbedding:
    """How the parameters with a row for each token are kept and applied. These are whole."""

    def place(self, table: Tensor) -> Tensor:
        return table

    def embed(self, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' rows, and the table as a tied decoder should use it."""
        return _LookUp.apply(tokens, table)

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        return LazyLogits(hidden, weight, bias)


class _LookUp(torch.autograd.Function):
    """Adds the rows' gradient straight into the tied decoder's.

    Autograd would fill a second table with zeros for it, and then add the two.
    """

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(tokens)
        return table.index_select(0, tokens), table[...]

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor, d_table: Tensor) -> tuple[None, Tensor]:
        (tokens,) = ctx.saved_tensors
        ops_for(d_rows).add_rows(d_table, tokens, d_rows)
        return None, d_table


class MaskedLMHead(nn.Module):
    def __init__(
        self,
        config: BertConfig,
        activation: str,
        norm: nn.LayerNorm,
        dense_bias: bool = True,
        decoder_bias: bool = True,
    ) -> None:
        super().__init__()
        vocab, width = config.vocab_size, config.hidden_size
        self.dense = Linear(width, width, dense_bias)
        self.activation = activation
        self.norm = norm
        self.decoder = None if config.tie_word_embeddings else nn.Linear(width, vocab, bias=False)
        self.bias = nn.Parameter(torch.zeros(vocab)) if decoder_bias else None

    def forward(self, x: Tensor) -> Tensor:
        """The states that the decoder reads."""
        ops = ops_for(x)
        return ops.norm(ops.activate(x, self.activation, self.dense), self.norm)


class Bert(nn.Module):
    """An encoder with its pretraining heads.

    Calling it on a `Batch` gives logits by head: "mlm", a row for each masked token, and
    "nsp", a row for each sequence, if the model has that head. With `states` it also gives
    "states", the encoder's last hidden state for every token. If its config has a task, its only
    head is "task".
    """

    heads: tuple[str, ...]
    layers: nn.ModuleList
    words: nn.Embedding
    mlm: MaskedLMHead

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        self.vocab_embedding = VocabEmbedding()
        self.task: TaskHead | None = None

    def forward(self, batch: Batch, states: bool = False) -> dict[str, Any]:
        if self.task:
            return self.finish(self.embed(batch), batch, range(len(self.layers)), states)
        words, table = self.vocab_embedding.embed(batch.input_ids, self.words.weight)
        weight, bias = self.mlm.decoder.weight if self.mlm.decoder else table, self.mlm.bias
        x = self.first_states(words, batch)
        outputs: dict[str, Any] = self.finish(x, batch, range(len(self.layers)), states)
        return outputs | {"mlm": self.vocab_embedding.project(outputs["mlm"], weight, bias)}

    def finish(self, x: Tensor, batch: Batch, layers: range, states: bool) -> dict[str, Tensor]:
        """Run the last `layers` and the heads, up to the decoder's input."""
        every = states or bool(self.task and self.task.shape.reads_all_tokens)
        x = self.encode(x, batch.at_all_tokens() if every else batch, layers)
        outputs = {"states": self.normalise(x)} if states else {}
        if self.task:
            last = outputs["states"] if states else self.normalise(x)
            return outputs | {"task": self.task(last, batch, every)}
        if not self.heads:
            return outputs
        return outputs | self.summarise(x.index_select(0, batch.outputs) if every else x, batch)

    def final_states(self, batch: Batch) -> Tensor:
        """The encoder's last hidden states, for the tokens in `batch.outputs`."""
        return self.normalise(self.encode(self.embed(batch), batch, range(len(self.layers))))

    def normalise(self, x: Tensor) -> Tensor:
        """Apply the norm that follows the last layer, if there is one."""
        return x

    def embed(self, batch: Batch) -> Tensor:
        words, _ = self.vocab_embedding.embed(batch.input_ids, self.words.weight)
        return self.first_states(words, batch)

    def first_states(self, words: Tensor, batch: Batch) -> Tensor:
        """From the tokens' rows of the table to the first layer's input."""
        raise NotImplementedError

    def encode(self, x: Tensor, batch: Batch, layers: range) -> Tensor:
        """Run these layers. The model's last returns only the rows in `batch.outputs`."""
        recompute = self.checkpoint_activations and torch.is_grad_enabled()
        rotations, update = self.rotations(batch), None
        for index in layers:
            # After the last attention, no other token can affect the loss.
            keep = batch.outputs if index == len(self.layers) - 1 else None
            layer, others = self.layers[index], (batch, keep, rotations[index])
            if recompute:
                x, update = checkpoint(layer, _sum(x, update), None, *others, use_reentrant=False)
            else:
                x, update = layer(x, update, *others)
        return _sum(x, update)

    def rotations(self, batch: Batch) -> list[Tensor | None]:
        """Each layer's table of rotary positions."""
        return [None] * len(self.layers)

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        """From the last layer's output to the decoder's input, and to any other head's logits."""
        raise NotImplementedError

    def initial_(self, name: str, weight: Tensor) -> None:
        """Fill the matrix called `name` with its starting values."""
        raise NotImplementedError

    def head_of(self, name: str) -> str | None:
        """The head to which the weight called `name` belongs, or None for the encoder's."""
        heads = {"mlm": "mlm", "nsp": "nsp", "pooler": "nsp", "task": "task"}
        return heads.get(name.partition(".")[0])

    def take_task(self) -> None:
        """Replace the pretraining heads by the config's task."""
        for head in self.heads:
            self.remove_head(head)
        self.task, self.heads = TaskHead(self.config), ("task",)

    def remove_head(self, head: str) -> None:
        self.heads = tuple(each for each in self.heads if each != head)
        for name in [name for name, _ in self.named_children() if self.head_of(name) == head]:
            setattr(self, name, None)

    @property
    def word_table(self) -> Tensor:
        return self.words.weight

    @property
    def decoder(self) -> tuple[Tensor, Tensor | None]:
        """Its weight and bias."""
        return (self.mlm.decoder or self.words).weight, self.mlm.bias

    def use_vocab_embedding(self, vocab_embedding: VocabEmbedding) -> None:
        self.vocab_embedding = vocab_embedding
        decoder = self.mlm and self.mlm.decoder
        owners = (self.words, "weight"), (decoder, "weight"), (self.mlm, "bias")
        for module, name in owners:
            if (table := getattr(module, name, None)) is not None:
                setattr(
                    module,
                    name,
                    nn.Parameter(vocab_embedding.place(table.data), table.requires_grad),
                )


def _sum(x: Tensor, update: Tensor | None) -> Tensor:
    return x if update is None else x + update
