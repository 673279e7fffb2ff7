"""How one replica is spread over a team's ranks.

By default every rank takes its own slice of the batch. The vocabulary's parameters may be sharded
over each tensor-parallel group, and the rest are either replicated by DDP or sharded by FSDP2.

If the layers are split too, a group shares one slice of the batch, and acts as one rank would.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP

from codistill.data.rows import Rows
from codistill.distributed.collectives import flat_dist_call
from codistill.distributed.dtensor import local
from codistill.distributed.teams import Teams
from codistill.losses import Term, head_loss
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch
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
        compiled: bool = False,
        layer_shards: int = 1,
    ) -> None:
        """`layer_shards` is 1, or the size of the tensor-parallel group."""
        self.teams, self.device, self.compiled = teams, device, compiled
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
        if self.compiled:
            model.compile_layers()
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

    Every rank of the team must bring the same weights. `extras` are trained beside the model.
    """

    def __init__(self, model: Bert, dims: ParallelDims, extras: Sequence[Tensor] = ()) -> None:
        self.model, self.teams, self.dims = model, dims.teams, dims
        self.module: nn.Module = model
        group = self.teams.team_group
        tables = {n: w for n, w in model.named_parameters() if isinstance(w, DTensor)}
        # What neither DDP nor FSDP averages, in buckets that each take one all-reduce.
        self._unwrapped = dims.by_holders([*tables.values(), *extras])
        if dims.layer_shards > 1:
            self._keep_split_layers(extras)
        elif dims.fsdp:
            mesh = DeviceMesh.from_group(group, dims.device.type)
            for layer in model.layers:
                fully_shard(layer, mesh=mesh)
            fully_shard(model, mesh=mesh, ignored_params=set(tables.values()))
        elif self.teams.team_size > 1:
            DDP._set_params_and_buffers_to_ignore_for_model(model, list(tables))
            # Some of transformers' models have weights that a masked LM never reads. A DDP that
            # looks for those keeps its first buckets.
            self.module = DDP(
                model,
                process_group=group,
                init_sync=False,
                gradient_as_bucket_view=True,
                find_unused_parameters=not model.config.unpadded,
            )
            if model.config.unpadded:
                self._settle_buckets(dims.device)

    def _keep_split_layers(self, extras: Sequence[Tensor]) -> None:
        """DDP takes no DTensors, and FSDP is given only the layers' split weights.

        The few whole weights are averaged over the entire team, although a group's ranks compute
        the same gradients for them. A GPU's sums are not repeatable, so the copies would drift.
        """
        model, dims = self.model, self.dims
        layers: list[list[Tensor]]
        layers = [[w for w in each.parameters() if isinstance(w, DTensor)] for each in model.layers]
        in_layers = {weight for weights in layers for weight in weights}
        rest = [weight for weight in model.parameters() if weight not in in_layers]
        self._unwrapped = dims.by_holders([*rest, *extras])
        if dims.fsdp:
            for module in (*model.layers, model):
                fully_shard(module, mesh=dims.mesh["dp"], ignored_params=set(rest))
        else:
            self._unwrapped += [(weights, self.teams.dp_group) for weights in layers]

    def _settle_buckets(self, device: torch.device) -> None:
        """DDP regroups its gradients after its first pass, which reorders their sums.

        Spending that pass on a dummy makes the first step of a resumed run like any other.
        """
        batch = Batch.pack(*Rows.filler()).to(device)
        losses = [
            head_loss(logits, [Term.of_labels(batch.labels[head])], 0).total
            for head, logits in self.module(batch).items()
        ]
        torch.autograd.backward(losses)
        self.model.zero_grad()

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Around a forward and backward pass. After the last, gradients are the ranks' mean."""
        if isinstance(self.module, DDP) and not last:
            with self.module.no_sync():
                yield
            return
        yield  # FSDP reduces every time, so that whole gradients are never held.
        if last and self.teams.team_size > 1:
            for weights, group in self._unwrapped:
                self._average(weights, group)

    @torch.no_grad()
    def _average(self, weights: Sequence[Tensor], group: ProcessGroup) -> None:
        gradients = [local(weight.grad) for weight in weights if weight.grad is not None]
        # A table's gradient is already the sum over the batches of its tensor-parallel group.
        terms = self.dims.dp_size if group is self.teams.dp_group else self.teams.team_size
        for gradient in gradients if terms > 1 else ():
            gradient /= terms
        if group.size() > 1:
            flat_dist_call(gradients, dist.all_reduce, group=group)

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP still holds some weights whole."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
