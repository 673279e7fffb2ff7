"""What the encoders share: the stack of layers and the masked-LM head."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from codistill.losses import LazyLogits, Logits
from codistill.models.activations import ACTIVATIONS
from codistill.models.attention import has_flash
from codistill.models.batch import Batch
from codistill.models.config import BertConfig
from codistill.models.layer import Layer
from codistill.ops.cpu.matmul import Linear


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
        return None, d_table.index_add_(0, tokens, d_rows)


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
        self.activation = ACTIVATIONS[activation]
        self.norm = norm
        self.decoder = None if config.tie_word_embeddings else nn.Linear(width, vocab, bias=False)
        self.bias = nn.Parameter(torch.zeros(vocab)) if decoder_bias else None

    def forward(self, x: Tensor) -> Tensor:
        """The states that the decoder reads."""
        return self.norm(self.activation(self.dense(x)))


class Bert(nn.Module):
    """An encoder with its pretraining heads.

    Calling it on a `Batch` gives logits by head: "mlm", a row for each masked token, and
    "nsp", a row for each sequence, if the model has that head. With `states` it also gives
    "states", the encoder's last hidden state for every token.
    """

    heads: tuple[str, ...]
    layers: nn.ModuleList
    words: nn.Embedding
    mlm: MaskedLMHead

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        self.captured = False
        """Train all the layers as one CUDA graph. Each shape of batch is compiled anew, and a
        pass overwrites the gradients of the one before."""
        self.vocab_embedding = VocabEmbedding()

    def forward(self, batch: Batch, states: bool = False) -> dict[str, Logits]:
        words, table = self.vocab_embedding.embed(batch.input_ids, self.words.weight)
        weight, bias = self.mlm.decoder.weight if self.mlm.decoder else table, self.mlm.bias
        wanted = batch.at_all_tokens() if states else batch
        x = self.encode(self.first_states(words, batch), wanted, range(len(self.layers)))
        outputs: dict[str, Any] = {"states": self.normalise(x)} if states else {}
        outputs |= self.summarise(x.index_select(0, batch.outputs) if states else x, batch)
        return outputs | {"mlm": self.vocab_embedding.project(outputs["mlm"], weight, bias)}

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
        if self.captured and torch.is_grad_enabled():
            torch.compiler.cudagraph_mark_step_begin()
            return _captured()(self, x, batch, layers)
        return self.run_layers(x, batch, layers)

    def run_layers(self, x: Tensor, batch: Batch, layers: range) -> Tensor:
        recompute = self.checkpoint_activations and torch.is_grad_enabled()
        extra = self.layer_arguments(batch)
        for index in layers:
            # After the last attention, no other token can affect the loss.
            keep = batch.outputs if index == len(self.layers) - 1 else None
            layer, arguments = self.layers[index], (x, batch, keep, *extra[index])
            x = (
                checkpoint(layer, *arguments, use_reentrant=False)
                if recompute
                else layer(*arguments)
            )
        return x

    def layer_arguments(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        """What else each layer takes."""
        return [()] * len(self.layers)

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        """From the last layer's output to the decoder's input, and to any other head's logits."""
        raise NotImplementedError

    def initial_(self, name: str, weight: Tensor) -> None:
        """Fill the matrix called `name` with its starting values."""
        raise NotImplementedError

    def head_of(self, name: str) -> str | None:
        """The head to which the weight called `name` belongs, or None for the encoder's."""
        return {"mlm": "mlm", "nsp": "nsp", "pooler": "nsp"}.get(name.partition(".")[0])

    def remove_head(self, head: str) -> None:
        self.heads = tuple(each for each in self.heads if each != head)
        for name in [name for name, _ in self.named_children() if self.head_of(name) == head]:
            setattr(self, name, None)

    @property
    def decoder(self) -> tuple[Tensor, Tensor | None]:
        """Its weight and bias."""
        return (self.mlm.decoder or self.words).weight, self.mlm.bias

    def compile_layers(self) -> None:
        for layer in self.layers:
            if isinstance(layer, Layer):
                layer.compiled = True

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


@cache
def _captured() -> Callable[..., Tensor]:
    torch._dynamo.config.optimize_ddp = False
    torch._dynamo.config.recompile_limit = 32  # Each rate of masking has its own shape.
    torch.compiler.assume_constant_result(has_flash)
    return torch.compile(Bert.run_layers, mode="reduce-overhead", dynamic=False)
