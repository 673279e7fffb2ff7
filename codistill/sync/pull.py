"""Moving toward the peers' weights, which a swap has already brought."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from codistill.distributed.dtensor import local, part_for
from codistill.sync.base import ParameterSync


class SwapPull(ParameterSync):
    """The gap is measured from the weights that we sent, so our progress since then is kept."""

    def __init__(self, model: nn.Module, peers: Sequence[nn.Module], share: float) -> None:
        self.model, self.peers, self.share = model, peers, share / len(peers)
        self.sent: list[Tensor] = []
        """Our side of the swap that has just landed, as the peers decoded it."""

    @torch.no_grad()
    def step(self) -> None:
        for peer in self.peers if self.sent else ():
            pairs = zip(self.sent, peer.parameters(), strict=True)
            for weight, (ours, theirs) in zip(self.model.parameters(), pairs, strict=True):
                gap = (theirs - ours).nan_to_num_(0, 0, 0)  # A diverged team pulls no other.
                local(weight.data).add_(part_for(weight, gap), alpha=self.share)
        self.sent = []
