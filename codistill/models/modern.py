"""ModernBERT: pre-norm, rotary positions, a gated feed-forward, and no next-sentence head."""

import math

from torch import Tensor, nn

from codistill.models.activations import ACTIVATIONS, gated
from codistill.models.attention import SelfAttention
from codistill.models.base import Bert, MaskedLMHead
from codistill.models.batch import Batch
from codistill.models.families import ModernConfig
from codistill.models.layer import Layer
from codistill.models.rotary import rotations
from codistill.ops.cpu.dropout import dropout
from codistill.ops.cpu.matmul import Linear

# These start smaller, so that the residual stream does not grow with depth.
_OUTPUT_WEIGHTS = ("out.weight", "down.weight", "dense.weight", "decoder.weight")


def _norm(config: ModernConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)


class _Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def rope_theta(config: ModernConfig, layer: int) -> float:
    return config.global_rope_theta if config.window(layer) is None else config.local_rope_theta


class ModernLayer(Layer):
    def __init__(self, config: ModernConfig, index: int) -> None:
        super().__init__()
        self.config = config
        # The embeddings have just been normalised when they reach the first layer.
        self.attention_norm = _norm(config) if index else nn.Identity()
        self.attention = SelfAttention(
            config, config.attention_bias, config.attention_dropout, config.window(index)
        )
        self.mlp_norm = _norm(config)
        self.mlp_input = nn.Identity()
        self.up = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.gate = Linear(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.activation = ACTIVATIONS[config.hidden_activation]
        self.mlp_dropout = _Dropout(config.mlp_dropout)
        self.down = Linear(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def attention_input(self, x: Tensor) -> Tensor:
        return self.attention_norm(x)

    def after_attention(self, x: Tensor, context: Tensor) -> Tensor:
        x = x + dropout(self.attention.out(context), self.config.attention_dropout, self.training)
        normed = self.mlp_input(self.mlp_norm(x))
        inner = gated(self.activation, self.up(normed), self.gate(normed))
        return x + self.down(self.mlp_dropout(inner))


class ModernBert(Bert):
    config: ModernConfig
    heads = ("mlm",)

    def __init__(self, config: ModernConfig) -> None:
        super().__init__(config)
        self.words = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embedding_norm = _norm(config)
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
        return dropout(self.embedding_norm(words), self.config.embedding_dropout, self.training)

    def layer_arguments(self, batch: Batch) -> list[tuple[Tensor, ...]]:
        config = self.config
        thetas = [rope_theta(config, layer) for layer in range(len(self.layers))]
        freqs_cis = {
            theta: rotations(batch.positions, batch.max_length, config.head_size, theta)
            for theta in set(thetas)
        }
        return [(freqs_cis[theta],) for theta in thetas]

    def normalise(self, x: Tensor) -> Tensor:
        return self.final_norm(x)

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"mlm": self.mlm(self.normalise(x[batch.sequences :]))}
