"""BERT and its close relatives: post-norm, learnt positions, and perhaps a next-sentence head."""

from torch import Tensor, nn

from codistill.models.activations import ACTIVATIONS
from codistill.models.attention import SelfAttention
from codistill.models.base import Bert, MaskedLMHead
from codistill.models.batch import Batch
from codistill.models.families import ClassicConfig
from codistill.models.layer import Layer
from codistill.ops.cpu.dropout import dropout
from codistill.ops.cpu.matmul import Linear


def _norm(config: ClassicConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class ClassicLayer(Layer):
    def __init__(self, config: ClassicConfig) -> None:
        super().__init__()
        self.attention = SelfAttention(config, True, config.attention_probs_dropout_prob)
        self.attention_norm = _norm(config)
        self.mlp_input = nn.Identity()
        self.up = Linear(config.hidden_size, config.intermediate_size)
        self.activation = ACTIVATIONS[config.hidden_act]
        self.down = Linear(config.intermediate_size, config.hidden_size)
        self.mlp_norm = _norm(config)
        self.dropout = config.hidden_dropout_prob
        self.attention_output_dropout = self.dropout if config.drops_attention_output else 0.0

    def after_attention(self, x: Tensor, context: Tensor) -> Tensor:
        update = self.attention.out(context)
        x = self.attention_norm(x + dropout(update, self.attention_output_dropout, self.training))
        update = self.down(self.activation(self.up(self.mlp_input(x))))
        return self.mlp_norm(x + dropout(update, self.dropout, self.training))


class ClassicBert(Bert):
    config: ClassicConfig

    def __init__(self, config: ClassicConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.words = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_position_embeddings, width)
        types = config.type_vocab_size
        self.segments = nn.Embedding(types, width) if types else None
        self.embedding_norm = _norm(config)
        self.layers = nn.ModuleList(ClassicLayer(config) for _ in range(config.num_hidden_layers))
        self.heads = ("mlm", "nsp") if config.next_sentence_head else ("mlm",)
        self.pooler = Linear(width, width) if config.next_sentence_head else None
        self.mlm = MaskedLMHead(config, config.head_activation or config.hidden_act, _norm(config))
        self.nsp = Linear(width, 2) if config.next_sentence_head else None

    def initial_(self, name: str, weight: Tensor) -> None:
        nn.init.normal_(weight, std=self.config.initializer_range)

    def first_states(self, words: Tensor, batch: Batch) -> Tensor:
        x = words
        if self.segments:  # A table of one row applies to every segment.
            x = x + (
                self.segments(batch.segment_ids)
                if self.config.token_types
                else self.segments.weight
            )
        x = self.embedding_norm(x + self.positions(batch.positions + self.config.first_position))
        return dropout(x, self.config.hidden_dropout_prob, self.training)

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        first, masked = x.split([batch.sequences, len(batch.masked_lm_ids)])
        outputs = {"mlm": self.mlm(masked)}
        if self.pooler and self.nsp:
            outputs["nsp"] = self.nsp(self.pooler(first).tanh())
        return outputs
