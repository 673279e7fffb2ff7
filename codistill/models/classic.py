"""BERT and its close relatives: post-norm, learnt positions, and perhaps a next-sentence head."""

from torch import Tensor, nn

from codistill.models.attention import SelfAttention
from codistill.models.base import Bert, Layer, MaskedLMHead
from codistill.models.batch import Batch
from codistill.models.families import ClassicConfig
from codistill.models.modules import Dropout, Embedding, Linear
from codistill.ops import ops_for


def _norm(config: ClassicConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class ClassicLayer(Layer):
    def __init__(self, config: ClassicConfig) -> None:
        super().__init__()
        self.attention = SelfAttention(config, True, config.attention_probs_dropout_prob)
        self.attention_norm = _norm(config)
        self.mlp_input = nn.Identity()
        self.up = Linear(config.hidden_size, config.intermediate_size)
        self.activation = config.hidden_act
        self.down = Linear(config.intermediate_size, config.hidden_size)
        self.mlp_norm = _norm(config)
        self.dropout = config.hidden_dropout_prob
        self.attention_output_dropout = self.dropout if config.drops_attention_output else 0.0

    def forward(
        self,
        x: Tensor,
        update: Tensor | None,
        batch: Batch,
        keep: Tensor | None,
        rotations: Tensor | None,
    ) -> tuple[Tensor, None]:
        ops, rate = ops_for(x), self.attention_output_dropout * self.training
        update = self.attention(x, batch, keep)
        x = x if keep is None else x.index_select(0, keep)
        _, x = ops.add_norm(x, update, self.attention_norm, rate)
        update = self.down(ops.activate(self.mlp_input(x), self.activation, self.up))
        _, x = ops.add_norm(x, update, self.mlp_norm, self.dropout * self.training)
        return x, None


class ClassicBert(Bert):
    config: ClassicConfig

    def __init__(self, config: ClassicConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.words = Embedding(config.vocab_size, width)
        self.positions = Embedding(config.max_position_embeddings, width)
        types = config.type_vocab_size
        self.segments = Embedding(types, width) if types else None
        self.embedding_norm = _norm(config)
        self.embedding_dropout = Dropout(config.hidden_dropout_prob)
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
        x = x + self.positions(batch.positions + self.config.first_position)
        return self.embedding_dropout(ops_for(x).norm(x, self.embedding_norm))

    def summarise(self, x: Tensor, batch: Batch) -> dict[str, Tensor]:
        first, masked = x.split([batch.sequences, len(batch.masked_lm_ids)])
        outputs = {"mlm": self.mlm(masked)}
        if self.pooler and self.nsp:
            outputs["nsp"] = self.nsp(self.pooler(first).tanh())
        return outputs
