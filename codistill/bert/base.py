"""What the two encoders share: the stack of layers and the masked-LM head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from codistill.bert.activations import ACTIVATIONS
from codistill.bert.batch import Batch
from codistill.bert.config import BertConfig
from codistill.losses import Logits, Projection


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
        self.dense = nn.Linear(width, width, dense_bias)
        self.activation = ACTIVATIONS[activation]
        self.norm = norm
        self.decoder = None if config.tie_word_embeddings else nn.Linear(width, vocab, bias=False)
        self.bias = nn.Parameter(torch.zeros(vocab)) if decoder_bias else None

    def forward(self, x: Tensor, embeddings: Tensor) -> Projection:
        weight = embeddings if self.decoder is None else self.decoder.weight
        return Projection(self.norm(self.activation(self.dense(x))), weight, self.bias)


class Bert(nn.Module):
    """An encoder with its pretraining heads.

    Calling it on a `Batch` gives logits by head: "mlm", a row for each masked token, and
    "nsp", a row for each sequence, if the model has that head.
    """

    heads: tuple[str, ...]

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)

    def forward(self, batch: Batch) -> dict[str, Logits]:
        raise NotImplementedError

    def initial_(self, name: str, weight: Tensor) -> None:
        """Fill the matrix called `name` with its starting values."""
        raise NotImplementedError

    def embed_words(self, batch: Batch) -> Tensor:
        # A sparse gradient is added straight into the tied decoder's dense one, which saves two
        # passes over the table. On GPUs those passes are cheap, and sparse sums wait for the host.
        sparse = self.config.tie_word_embeddings and batch.input_ids.device.type == "cpu"
        return F.embedding(batch.input_ids, self.words.weight, sparse=sparse)

    def encode(
        self, layers: nn.ModuleList, x: Tensor, batch: Batch, *extra: Any
    ) -> tuple[Tensor, Tensor]:
        """Run the layers, and return the final states at the [CLS] and at the masked tokens."""
        recompute = self.checkpoint_activations and torch.is_grad_enabled()
        for layer in layers:
            # After the last attention, no other token can affect the loss.
            arguments = x, batch, batch.outputs if layer is layers[-1] else None, *extra
            x = (
                checkpoint(layer, *arguments, use_reentrant=False)
                if recompute
                else layer(*arguments)
            )
        first, masked = x.split([batch.sequences, len(batch.masked_lm_ids)])
        return first, masked
