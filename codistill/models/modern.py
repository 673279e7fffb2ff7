"""ModernBERT: pre-norm, rotary positions, a gated feed-forward, and no next-sentence head."""

import math

from torch import Tensor, nn

from codistill.models.attention import SelfAttention
from codistill.models.base import Bert, Layer, MaskedLMHead
from codistill.models.batch import Batch
from codistill.models.families import ModernConfig
from codistill.models.modules import Dropout, Embedding, Linear
from codistill.ops import ops_for
from codistill.ops.reference import rotary_table

# These start smaller, so that the residual stream does not grow with depth.
_OUTPUT_WEIGHTS = ("out.weight", "down.weight", "dense.weight", "decoder.weight")


def _norm(config: ModernConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)


def rope_theta(config: ModernConfig, layer: int) -> float:
    return config.global_rope_theta if config.window(layer) is None else config.local_rope_theta


class ModernLayer(Layer):
    def __init__(self, config: ModernConfig, index: int) -> None:
        super().__init__()
        # The embeddings have just been normalised when they reach the first layer.
        self.attention_norm = _norm(config) if index else None
        self.attention = SelfAttention(
            config, config.attention_bias, config.attention_dropout, config.window(index)
        )
        self.mlp_norm = _norm(config)
        self.mlp_input = nn.Identity()
        self.up = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.gate = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.activation = config.hidden_activation
        self.mlp_dropout = Dropout(config.mlp_dropout)
        self.down = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(
        self,
        x: Tensor,
        update: Tensor | None,
        batch: Batch,
        keep: Tensor | None,
        rotations: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ops, normed = ops_for(x), x
        if self.attention_norm:
            x, normed = ops.add_norm(x, update, self.attention_norm)
        update = self.attention(normed, batch, keep, rotations)
        x = x if keep is None else x.index_select(0, keep)
        x, normed = ops.add_norm(x, update, self.mlp_norm, self.attention.dropout * self.training)
        inner = ops.activate(self.mlp_input(normed), self.activation, self.up, self.gate)
        return x, self.down(self.mlp_dropout(inner))


class ModernBert(Bert):
    config: ModernConfig
    heads = ("mlm",)

    def __init__(self, config: ModernConfig) -> None:
        super().__init__(config)
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.embedding_norm = _norm(config)
        self.embedding_dropout = Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(ModernLayer(config, n) for n in range(config.num_hidden_layers))
        self.final_norm = _norm(config)
        self.mlm = MaskedLMHead(
            config,
            config.classifier_activation,
            _norm(config),
            config.classifier_bias,
            config.decoder_bias,
        )

    def initial_(self, name: str, weight: Tensor) -> None:
        std = self.config.initializer_range
        if name.endswith(_OUTPUT_WEIGHTS):
            std /= math.sqrt(2 * self.config.num_hidden_layers)
        limit = self.config.initializer_cutoff_factor * std
        nn.init.trunc_normal_(weight, std=std, a=-limit, b=limit)

    def first_states(self, words: Tensor, batch: Batch) -> Tensor:
        return self.embedding_dropout(ops_for(words).norm(words, self.embedding_norm))

    def rotations(self, batch: Batch) -> list[Tensor | None]:
        config, device = self.config, batch.positions.device
        thetas = [rope_theta(config, layer) for layer in range(len(self.layers))]
        tables = {
            theta: rotary_table(batch.max_length, config.head_size, theta, device)
            for theta in dict.fromkeys(thetas)
        }
        return [tables[theta] for theta in thetas]

    def normalise(self, x: Tensor) -> Tensor:
        return ops_for(x).norm(x, self.final_norm)

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mlm": self.mlm(self.normalise(x[batch.sequences :]))}
