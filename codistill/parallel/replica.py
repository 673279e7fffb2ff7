"""How one replica is spread over a team's ranks.

By default every rank takes its own slice of the batch. The vocabulary's parameters may be sharded
over each tensor-parallel group, and the rest are either replicated or sharded by FSDP2.

If the layers are split too, a group shares one slice of the batch, and acts as one rank would.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

from codistill.distributed.collectives import flat_dist_call
from codistill.distributed.dtensor import local
from codistill.distributed.teams import Teams
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.build import allocate
from codistill.parallel.tensor_parallel import (
    SharedBatchEmbedding,
    VocabParallelEmbedding,
    split_layers,
)


class ParallelDims:
    def __init__(
        self,
        teams: Teams,
        device: torch.device,
        fsdp: bool = False,
        layer_shards: int = 1,
        replays: bool = False,
    ) -> None:
        """`layer_shards` is 1, or the size of the tensor-parallel group."""
        self.teams, self.device, self.replays = teams, device, replays
        self.layer_shards = layer_shards
        self.dp_size, self.dp_rank = (n // layer_shards for n in (teams.team_size, teams.team_rank))
        """The slices of the team's batch, and which of them this rank takes."""
        self.fsdp = fsdp and self.dp_size > 1
        self.vocab_embedding = VocabEmbedding()
        if teams.tp_group:
            ranks = torch.arange(teams.team_size).view(-1, teams.tp_group.size()) + teams.leader
            groups = [teams.dp_group, teams.tp_group]
            self.mesh = DeviceMesh.from_group(
                groups, device.type, ranks, mesh_dim_names=("dp", "tp")
            )
            kind = SharedBatchEmbedding if layer_shards > 1 else VocabParallelEmbedding
            self.vocab_embedding = kind(self.mesh["tp"])

    @property
    def sharded(self) -> bool:
        """Whether a forward pass, or a look at the weights, needs other ranks."""
        return self.fsdp or self.teams.tp_group is not None

    def place(self, model: Bert) -> Bert:
        """Keep only this rank's share of a model, on its device. Doing it again changes nothing.

        A model on the meta device gets memory for that share alone, which is yet to be filled.
        """
        if model.vocab_embedding is self.vocab_embedding:
            return model
        model.use_vocab_embedding(self.vocab_embedding)
        if self.layer_shards > 1:
            split_layers(model, self.mesh["tp"])
        return allocate(model, self.device)

    def by_holders(self, weights: Iterable[Tensor]) -> list[tuple[list[Tensor], ProcessGroup]]:
        """The split weights and then the whole ones, each with the ranks that hold the same."""
        split: list[Tensor] = []
        unsplit: list[Tensor] = []
        for weight in weights:
            (split if isinstance(weight, DTensor) else unsplit).append(weight)
        return [(split, self.teams.dp_group), (unsplit, self.teams.team_group)]

    def broadcast(self, model: Bert) -> None:
        """Give the team one set of weights. Processors may draw different ones from one seed."""
        for weights, group in self.by_holders(weight.data for weight in model.parameters()):
            if self.teams.team_size > 1 and group.size() > 1:
                flat_dist_call(map(local, weights), dist.broadcast, group=group, group_src=0)


class Replica:
    """The model being trained, and the sums that make its gradients the team's.

    Every rank of the team must bring the same weights.
    """

    def __init__(self, model: Bert, dims: ParallelDims) -> None:
        self.model, self.teams, self.dims = model, dims.teams, dims
        self._split = [weight for weight in model.parameters() if isinstance(weight, DTensor)]
        """The weights that the tensor-parallel group splits, and that FSDP does not take."""
        if not dims.fsdp:
            return
        if dims.layer_shards > 1:  # FSDP is given only the layers' split weights.
            in_layers = {w for w in model.layers.parameters() if isinstance(w, DTensor)}
            mesh, ignored = dims.mesh["dp"], set(model.parameters()) - in_layers
            self._split = [weight for weight in self._split if weight in ignored]
        else:
            mesh = DeviceMesh.from_group(self.teams.team_group, dims.device.type)
            ignored = set(self._split)
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh, ignored_params=ignored)  # type: ignore[call-overload]

    @torch.no_grad()
    def reduce_split_gradients(self) -> None:
        """Make them the ranks' mean. FSDP has done that for its own, after each micro-batch."""
        teams = self.teams
        # A table's gradient is already the sum over the batches of its tensor-parallel group.
        gradients = [local(weight.grad) for weight in self._split if weight.grad is not None]
        if gradients and self.dims.dp_size > 1:
            torch._foreach_div_(gradients, self.dims.dp_size)
        if gradients and teams.dp_group.size() > 1:
            flat_dist_call(gradients, dist.all_reduce, group=teams.dp_group)

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP still holds some weights whole."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
