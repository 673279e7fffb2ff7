"""The memory of a job's ranks, and the size of its snapshots, from the shapes of their tensors."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch

from codistill.comm.codec import encoded_size
from codistill.config import TrainConfig
from codistill.distributed.environment import launched
from codistill.losses.logits import ACCELERATOR_CHUNK, CPU_CHUNK
from codistill.models.build import build_meta_model, parameter_count
from codistill.models.families import BertConfig, ModernConfig
from codistill.ops import best_ops
from codistill.optim.optimizer import Optimizer, optimizer_class
from codistill.optim.precision import DTYPES
from codistill.spec.averaging import choose_averaging
from codistill.spec.run import RunSpec
from codistill.training.builders import hidden_matrices

# A process that has trained with torch. On a GPU it is a guess at what CUDA and NCCL take.
_CPU_PROCESS_BYTES, _GPU_PROCESS_BYTES = 410 << 20, 2 << 30
# Freed blocks are not all used again. In glibc's heap that is much worse for those whose size
# changes from batch to batch. These factors come from runs on CPUs.
_FRAGMENTATION = 1.15
_CPU_BATCH_FRAGMENTATION = {"fp32": 1.4, "bf16": 2.6, "fp16": 2.6}
_TRITON_CHUNKS = 8  # As `TritonOps.loss_chunks`, which only a machine with a GPU can import.


class Machine(NamedTuple):
    is_cpu: bool
    capacity: int
    """The memory of one GPU, or else of the machine or its container."""
    ranks: int
    """Those on this machine."""

    @classmethod
    def of(cls, config: TrainConfig, device: torch.device) -> Self:
        ranks = config.parallel.num_ranks or 1
        if launched():
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        size = config.card.gibibytes << 30 if config.card else capacity(device)
        return cls(device.type == "cpu", size, ranks)


def capacity(device: torch.device) -> int:
    if device.type != "cpu":  # In whole GiB, so that a run chooses as its `--gpus` plan did.
        total = torch.get_device_module(device).get_device_properties(device).total_memory
        return total >> 30 << 30
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


class Memory(NamedTuple):
    """Peak bytes on the device that trains."""

    first_rank: float
    """Of a team. It also holds each snapshot while that is written, unless it has a GPU."""
    other_ranks: float


class Footprint:
    """Of one team, with every sample at its full length and masked at the highest rate."""

    def __init__(self, spec: RunSpec, team: int, on_cpu: bool) -> None:
        self.spec, self.on_cpu = spec, on_cpu
        self.config = config = spec.config
        self.model = spec.models.configs[team]
        self.shards = config.parallel.layer_shards
        self.width = DTYPES[spec.precision].itemsize
        distill, meta = config.distill, build_meta_model(self.model)
        swapped = distill.peers_of(team, config.num_teams) if distill.swaps_weights else []
        self.peers = [spec.models.configs[peer] for peer in swapped]
        self.count = parameter_count(self.model)
        self.payload = encoded_size(meta, distill.wire_format) if self.peers else 0
        weights = dict(meta.named_parameters())
        self.largest = max(weight.numel() for weight in weights.values())
        keys, hidden = optimizer_class(config.optimizer.name).state_keys, hidden_matrices(meta)
        self.hidden = sum(weights[name].numel() for name in hidden)
        state = self.hidden * len(keys("hidden")) + (self.count - self.hidden) * len(keys("table"))
        self.process = _CPU_PROCESS_BYTES if on_cpu else _GPU_PROCESS_BYTES
        self.loss_chunks = _TRITON_CHUNKS if spec.execution.fused else 1
        lowers = spec.execution.fused and spec.precision == "bf16" and self.model.unpadded
        self.residual = 2 if lowers else 4  # The bytes of a value in the residual stream.
        if on_cpu:
            self.loss_chunks = best_ops(torch.device("cpu")).loss_chunks
        self.averaging = choose_averaging(config)
        # The weights, the optimizer's state, any moving average, and the state of averaging.
        self.copies = 1 + state / self.count + bool(config.optimizer.ema_decay)
        self.copies += self.averaging.saved_copies if self.averaging else 0

    @property
    def held(self) -> float:
        """From step to step, however small the batch. The gradients are never freed."""
        config, teacher = self.config, self.spec.teacher
        held = 4 * (self.copies + 1) * self._local(self.model, config.parallel.fsdp)
        held += 4 * sum(map(self._local, self.peers))
        if self.width == 2 and not self.on_cpu:  # Each model has one lowered copy.
            held += 2 * sum(map(self._local, [self.model, *self.peers]))
        if teacher:
            tables = _tables(teacher.config) / config.parallel.tensor_parallel_size
            layers = DTYPES[teacher.precision].itemsize * (self._local(teacher.config) - tables)
            held += 4 * tables + layers * self.spec.runs_teacher
        return held

    @property
    def snapshot_bytes(self) -> float:
        """With its peers, as after burn-in."""
        distill = self.config.distill
        in_flight = self.payload * (distill.overlaps and not distill.folder)
        return 4 * (self.copies * self.count + sum(map(parameter_count, self.peers))) + in_flight

    @property
    def saving_bytes(self) -> float:
        """What the first rank's host holds of a snapshot. Split layers go a tensor at a time."""
        return self.snapshot_bytes if self.shards == 1 else 3 * 4 * self.largest

    def memory(self, accumulation: int) -> Memory:
        config, held, tokens = self.config, self.process + self.held, self._tokens(accumulation)
        passes, exchange = self._passes(tokens), self._exchange()
        update = _FRAGMENTATION * 8 * min(self.hidden, Optimizer.stack_elements)
        step = max(passes, update)
        if self.spec.execution.replayed:
            # Each of the two graphs keeps a pool, which neither exchanges nor evaluations can use.
            held += passes + update
            step = self._layer(self.model) * tokens + 12 * self._logits(tokens)
        background = self.payload * (1 + len(self.peers)) * config.distill.overlaps * self.on_cpu
        passing = max(step + background, exchange)
        saving = self.saving_bytes * (self.on_cpu and not config.checkpoint.skip_checkpoint)
        # A snapshot at the very end can take the memory that the steps have freed.
        first = passing + saving if count_snapshots(self.spec) > 1 else max(passing, saving)
        whole = config.parallel.tensor_parallel_size == 1 and not config.parallel.fsdp
        only_first = self.payload * (1 if whole else 1 + len(self.peers))
        return Memory(held + first, held + max(step, exchange - only_first))

    def teacher_rank(self, accumulation: int) -> float:
        """The first stage's, which also holds the embeddings."""
        teacher = self.spec.teacher
        assert teacher is not None
        tables = _tables(teacher.config)
        layers = DTYPES[teacher.precision].itemsize * (parameter_count(teacher.config) - tables)
        working = self._layer(teacher.config) * self._tokens(accumulation)
        return (
            self.process + 4 * tables / self.shards + layers / self.config.teacher.ranks + working
        )

    def _tokens(self, accumulation: int) -> int:
        """In a micro-batch."""
        samples = self.config.data.train_batch_size // self.spec.dp_size // accumulation
        return samples * self.spec.data.max_length

    def _logits(self, tokens: int, chunks: float = 1) -> float:
        """How many of a micro-batch's logits lie in so many chunks."""
        masked = max(each.masked for each in self.spec.data.sources)
        count = tokens * min(1, masked + self.config.data.extra_masking) * self.model.vocab_size
        chunk = CPU_CHUNK if self.on_cpu else ACCELERATOR_CHUNK
        return min(count / self.shards, chunks * chunk if self.model.unpadded else count)

    def _passes(self, tokens: int) -> float:
        config, model, teacher = self.config, self.model, self.spec.teacher
        layer, depth = self._layer(model), model.num_hidden_layers
        # The last layer runs mostly on the masked tokens, which leaves room for the head.
        activations = (depth + (not self.on_cpu)) * layer
        if config.runtime.checkpoint_activations:
            activations = depth * self.residual * model.hidden_size + 2 * layer
        if teacher and self.spec.runs_teacher:
            activations += self._layer(teacher.config) / 2

        dense = config.distill.exchanges_logits and not config.distill.compact
        models = 1 + len(self.peers) + dense + bool(teacher)
        logits = 12 * models * self._logits(tokens)
        if config.distill.exchanges_logits:  # They are kept from their sending until the loss.
            copies = config.num_teams if dense else 1
            logits += self.width * copies * self._logits(tokens, math.inf)
        elif self.loss_chunks > 1 and models <= 2 and config.parallel.tensor_parallel_size == 1:
            logits = self.width * models * self._logits(tokens, self.loss_chunks)  # In place.
        if self.on_cpu and self.spec.data.pairs:  # Their batches vary in size.
            activations *= _CPU_BATCH_FRAGMENTATION[self.spec.precision]

        # The decoder's gradient is made apart, and each model's decoder is padded as it is cast.
        tables = _tables(model) / config.parallel.tensor_parallel_size
        weights = (4 + 2 * models * (self.width == 2)) * tables
        if self.on_cpu:  # There, joined and cast weights last until the backward pass.
            weights += 3 * model.hidden_size**2 * self.width * depth / self.shards
            weights += 2 * (self._local(model) - tables) * (self.width == 2)
        if config.parallel.fsdp:  # The embeddings and a layer are whole, with their gradients.
            weights += 4 * (tables + 4 * (self.count - _tables(model)) / depth / self.shards)
        return _FRAGMENTATION * (activations * tokens + logits + weights)

    def _exchange(self) -> float:
        """Between steps: the weights that come and go, or an outer step's copies of the change."""
        swap = self.payload * (1 + len(self.peers))
        copied = self.averaging.working_bytes(self.count, self.largest) if self.averaging else 0
        return _FRAGMENTATION * max(swap, copied)

    def _layer(self, model: BertConfig) -> float:
        """What one layer keeps of each token for its backward pass."""
        width, gated = self.width, isinstance(model, ModernConfig)
        fused, weights = self.loss_chunks > 1 and model.unpadded, 0
        # Each of two norms has an input and an output. Attention has three inputs and an output.
        residual, attention, inner = 4, 4 * width, 4 if gated else 2
        if self.on_cpu:  # Attention is in fp32, and dropout keeps its masks.
            drops = getattr(
                model, "attention_dropout" if gated else "attention_probs_dropout_prob", 1
            )
            residual, attention = 4 + bool(drops), width + (12 if drops else 16)
            inner -= gated and fused and width == 4
            weights = bool(drops) * (1 if fused else 5 if model.unpadded else 12)
        else:  # Only our own kernels keep no dropout mask. Any compiled gate keeps one value less.
            residual = self.residual if fused else 5
            inner -= gated and self.spec.execution.compiled
        split = attention * model.hidden_size + inner * width * model.intermediate_size
        split += weights * model.num_attention_heads * self.spec.data.max_length
        return 2 * (residual + width) * model.hidden_size + split / self.shards

    def _local(self, model: BertConfig, fsdp: bool = False) -> float:
        """The parameters on one rank."""
        tables, shards = _tables(model), self.config.parallel.tensor_parallel_size
        if self.shards > 1:
            layers = _layer_matrices(model)
            split = tables / shards + layers / (self.spec.team_size if fsdp else shards)
            return split + parameter_count(model) - tables - layers
        rest = self.spec.team_size if fsdp else 1
        return (parameter_count(model) - tables) / rest + tables / (shards if shards > 1 else rest)


def footprints(spec: RunSpec, machine: Machine) -> list[Footprint]:
    """One for each of the job's teams."""
    numbers = spec.config.job_teams
    if spec.models.differ:
        return [Footprint(spec, team, machine.is_cpu) for team in numbers]
    return [Footprint(spec, numbers[0], machine.is_cpu)] * len(numbers)


def peak_bytes(spec: RunSpec, machine: Machine) -> Callable[[int], float]:
    """For each accumulation, what the fullest GPU needs, or what the machine's ranks all do."""
    teams, teachers = footprints(spec, machine), spec.config.teacher.ranks

    def peak(accumulation: int) -> float:
        each = {team: team.memory(accumulation) for team in set(teams)}
        ranks = [each[team][rank > 0] for team in teams for rank in range(spec.team_size)]
        if spec.config.distill.family:  # They share a process.
            shared = teams[0].process * (len(teams) - 1)
            ranks = [sum(ranks[n :: spec.team_size]) - shared for n in range(spec.team_size)]
        if teachers:
            ranks += [teams[0].teacher_rank(accumulation)] * teachers
        return sum(ranks[: machine.ranks]) if machine.is_cpu else max(ranks)

    return peak


def count_snapshots(spec: RunSpec) -> int:
    """How many the rest of the phase writes."""
    saving, start, last = spec.config.checkpoint, spec.resume.state.step, spec.last_step
    if saving.skip_checkpoint or start >= last:
        return 0
    before = max(start, saving.first_checkpoint_step - 1)
    cools = spec.config.schedule.flat_steps is not None
    return max(0, (last - 1) // saving.every - before // saving.every) + 1 + cools


def _tables(model: BertConfig) -> int:
    """The parameters that have a row for each token. A fallback model's may be narrower."""
    tables = model.vocab_size * model.hidden_size * (1 if model.tie_word_embeddings else 2)
    return min(tables, parameter_count(model))


def _layer_matrices(model: BertConfig) -> int:
    """The parameters that `--tensor_parallel all` splits, beside the tables."""
    feed_forward = model.intermediate_size * (3 if isinstance(model, ModernConfig) else 2)
    return model.num_hidden_layers * model.hidden_size * (4 * model.hidden_size + feed_forward)
