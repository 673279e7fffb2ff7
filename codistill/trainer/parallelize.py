"""How one replica is spread over a team's ranks.

Every rank takes its own slice of the batch. The vocabulary's parameters may be sharded over each
tensor-parallel group, and the rest are either replicated by DDP or sharded by FSDP2.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from codistill.data.rows import Rows
from codistill.distributed.collectives import flat_dist_call, gather_rows, row_counts, sum_own_rows
from codistill.distributed.dtensor import local
from codistill.distributed.teams import Teams
from codistill.losses import LazyLogits, Term, VocabShard, head_loss
from codistill.models.base import Bert, VocabEmbedding
from codistill.models.batch import Batch


class VocabParallelEmbedding(VocabEmbedding):
    """Each rank holds some tokens' rows, and applies them to the whole group's batch.

    Only hidden states cross between ranks, never logits.
    """

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.mesh = DeviceMesh.from_group(group, device.type)

    def place(self, table: Tensor) -> Tensor:
        cut = [dtensor.Shard(0)]
        part = dtensor.distribute_tensor(table.to(self.device), self.mesh, cut, src_data_rank=None)
        return part.clone()  # A view would keep the whole table alive.

    def embed(self, tokens: Tensor, table: Tensor, sparse: bool) -> Tensor:
        counts, part = row_counts(tokens, self.group), local(table)
        tokens = gather_rows(tokens, counts, self.group) - self._first(table)
        nearest = tokens.clamp(0, len(part) - 1)
        found = F.embedding(nearest, part) * (nearest == tokens)[:, None]
        return sum_own_rows(found, counts, self.group)

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        counts = row_counts(hidden, self.group)
        shard = VocabShard(self.group, self._first(weight), len(weight), tuple(counts))
        hidden = gather_rows(hidden, counts, self.group)
        return LazyLogits(hidden, local(weight), None if bias is None else local(bias), shard)

    def _first(self, table: Tensor) -> int:
        return -(-len(table) // self.group.size()) * self.group.rank()


class ParallelDims:
    def __init__(
        self, teams: Teams, device: torch.device, fsdp: bool = False, compiled: bool = False
    ) -> None:
        self.teams, self.device, self.compiled = teams, device, compiled
        self.fsdp = fsdp and teams.team_size > 1
        self.vocab_embedding = (
            VocabParallelEmbedding(teams.tp_group, device) if teams.tp_group else VocabEmbedding()
        )

    @property
    def sharded(self) -> bool:
        """Whether a forward pass, or a look at the weights, needs other ranks."""
        return self.fsdp or self.teams.tp_group is not None

    def place(self, model: Bert) -> Bert:
        """Move a model to this rank's device, with only its share of the vocabulary."""
        model.use_vocab_embedding(self.vocab_embedding)
        if self.compiled:
            model.compile_layers()
        return model.to(self.device)


class Replica:
    """The model being trained, and the sums that make its gradients the team's.

    Every rank of the team must bring the same weights. `extras` are trained beside the model.
    """

    def __init__(self, model: Bert, dims: ParallelDims, extras: Sequence[Tensor] = ()) -> None:
        self.model, self.teams = model, dims.teams
        self.module: nn.Module = model
        group = self.teams.team_group
        tables = {n: w for n, w in model.named_parameters() if isinstance(w, dtensor.DTensor)}
        self._unwrapped: list[tuple[Sequence[Tensor], ProcessGroup]] = [
            (list(tables.values()), self.teams.dp_group),
            (list(extras), group),
        ]
        if dims.fsdp:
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
        for gradient in gradients:
            gradient /= self.teams.team_size
        flat_dist_call(gradients, dist.all_reduce, group=group)

    def reshard(self) -> None:
        """After a forward pass with no backward, FSDP still holds some weights whole."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()
