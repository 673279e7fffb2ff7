"""Self-attention over sequences that lie end to end."""

from torch import Tensor, nn

from codistill.models.batch import Batch
from codistill.models.families import BertConfig
from codistill.models.modules import Linear
from codistill.ops import ops_for
from codistill.ops.reference import Heads


class SelfAttention(nn.Module):
    """Query, key and value come from one multiplication, but remain three parameters.

    LAMB takes a trust ratio for each tensor, so one fused parameter would change the update.
    """

    part = 0, 1
    """`(index, count)`, if its heads are one of `count` equal parts of a wider model's."""

    def __init__(
        self, config: BertConfig, bias: bool, dropout: float, window: int | None = None
    ) -> None:
        super().__init__()
        width = config.hidden_size
        self.input = nn.Identity()
        self.query, self.key, self.value, self.out = (Linear(width, width, bias) for _ in range(4))
        self.heads, self.dropout, self.window = config.num_attention_heads, dropout, window

    def forward(
        self, x: Tensor, batch: Batch, keep: Tensor | None, rotations: Tensor | None = None
    ) -> Tensor:
        """With `keep`, return only those rows."""
        heads = Heads(self.heads, self.window, self.dropout * self.training, rotations, self.part)
        projections = self.query, self.key, self.value
        return self.out(ops_for(x).attention(self.input(x), projections, heads, batch, keep))
