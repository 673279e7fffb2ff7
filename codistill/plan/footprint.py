"""The memory of a job's ranks, and the size of its snapshots, from the shapes of their tensors."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from codistill.comm.codec import encoded_size
from codistill.losses.logits import ACCELERATOR_CHUNK, CPU_CHUNK
from codistill.models.build import build_meta_model, parameter_count
from codistill.models.families import BertConfig, ModernConfig
from codistill.optim.optimizer import optimizer_class
from codistill.optim.precision import DTYPES
from codistill.plan.sample import DataSample
from codistill.spec.averaging import choose_averaging
from codistill.spec.run import RunSpec
from codistill.training.builders import hidden_matrices

# A process that has trained with torch. On a GPU it is a guess at CUDA's context and kernels.
_CPU_PROCESS_BYTES, _GPU_PROCESS_BYTES = 410 << 20, 1 << 30
# Freed blocks are not all used again. In glibc's heap that is much worse for those whose size
# changes from batch to batch. These factors were fitted to runs on CPUs.
_FRAGMENTATION = 1.25
_CPU_BATCH_FRAGMENTATION = {"fp32": 1.8, "bf16": 3.4, "fp16": 3.4}
_CHUNKS_OF_LOGITS = 2  # The loss holds about this many for each model that takes part.


class Memory(NamedTuple):
    """Peak bytes on the device that trains."""

    first_rank: float
    """Of a team. It also holds each snapshot while that is written, unless it has a GPU."""
    other_ranks: float


class Footprint:
    """Of one team."""

    def __init__(self, spec: RunSpec, team: int, device: torch.device) -> None:
        self.spec, self.on_cpu = spec, device.type == "cpu"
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
        self.ops = spec.execution.ops(device)
        self.averaging = choose_averaging(config)
        # The weights, the optimizer's state, any moving average, and the state of averaging.
        self.copies = 1 + state / self.count + bool(config.optimizer.ema_decay)
        self.copies += self.averaging.saved_copies if self.averaging else 0

    @cached_property
    def sample(self) -> DataSample:
        return DataSample.read(self.spec)

    @property
    def least_bytes(self) -> float:
        """What a rank holds, however small the batch."""
        return self._held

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
        config = self.config
        held = self._held + (_CPU_PROCESS_BYTES if self.on_cpu else _GPU_PROCESS_BYTES)
        step, exchange = self._step(accumulation), self._exchange()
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
        teacher, stages = self.spec.teacher, self.config.teacher.ranks // self.shards
        assert teacher is not None
        tables = 4 * _tables(teacher.config) / self.shards
        count = (parameter_count(teacher.config) - _tables(teacher.config)) / self.shards
        layers = DTYPES[teacher.precision].itemsize * count
        working = self._layer(teacher.config, self._micro_batch(accumulation))
        process = _CPU_PROCESS_BYTES if self.on_cpu else _GPU_PROCESS_BYTES
        return process + tables + layers / stages + working

    @property
    def _held(self) -> float:
        """From step to step, with the gradients."""
        config, teacher = self.config, self.spec.teacher
        held = 4 * (self.copies + 1) * self._local(self.model, config.parallel.fsdp)
        held += 4 * sum(map(self._local, self.peers))
        if teacher and (teacher.cache or config.teacher.ranks):
            held += 4 * _tables(teacher.config) / config.parallel.tensor_parallel_size
        elif teacher:
            held += self._frozen_bytes(teacher.config, teacher.precision)
        return held

    @property
    def _waste(self) -> float:
        """The further factor on the memory that depends on the batch."""
        lengths = self.sample.lengths
        varies = self.on_cpu and (lengths < lengths.max()).mean() > 0.01
        return _CPU_BATCH_FRAGMENTATION[self.spec.precision] / _FRAGMENTATION if varies else 1

    def _micro_batch(self, accumulation: int) -> int:
        return self.config.data.train_batch_size // self.spec.dp_size // accumulation

    def _step(self, accumulation: int) -> float:
        config, model, size = self.config, self.model, self._micro_batch(accumulation)
        layer, depth = self._layer(model, size), model.num_hidden_layers
        # The last layer runs its feed-forward part on few tokens. That leaves room for the
        # gradients of the layer that is in its backward pass, which the CPU's kernels make smaller.
        activations = (depth - 0.5 * (self._fused and model.unpadded)) * layer
        if config.runtime.checkpoint_activations:
            inputs = 4 * model.hidden_size * self.sample.largest(self.sample.lengths, size)
            activations = depth * inputs + 1.5 * layer
        if self.spec.teacher and not (self.spec.teacher.cache or config.teacher.ranks):
            activations = max(activations, self._layer(self.spec.teacher.config, size))

        sources = len(self.peers) + config.distill.exchanges_logits + bool(self.spec.teacher)
        logits = self.sample.largest(self.sample.predictions, size) * model.vocab_size
        if model.unpadded:
            chunk = CPU_CHUNK if self.on_cpu else ACCELERATOR_CHUNK
            logits = min(logits, chunk * max(1, self.ops.loss_chunks / _CHUNKS_OF_LOGITS))
        logits *= 4 * _CHUNKS_OF_LOGITS * (1 + sources) / self.shards
        tables = _tables(model) / config.parallel.tensor_parallel_size
        # Autocast's copies of the weights last until the backward pass, as do the joined
        # weights of the queries, keys and values.
        casts = 2 * (self._local(model) + sources * tables) * (self.width == 2)
        joined = 3 * model.hidden_size**2 * self.width * depth / self.shards
        forward = self._waste * (activations + logits) + casts + joined + 4 * tables

        if config.parallel.fsdp:  # The embeddings and a layer are whole, with their gradients.
            forward += 4 * (tables + 4 * (self.count - _tables(model)) / depth / self.shards)
        update = max(4 * tables, 8 * min(self.hidden, 1 << 26))
        return _FRAGMENTATION * max(forward, update)

    @property
    def _fused(self) -> bool:
        return self.ops.loss_chunks > 1

    def _exchange(self) -> float:
        """Between steps: the weights that come and go, or an outer step's copies of the change."""
        swap = self.payload * (1 + len(self.peers))
        copied = self.averaging.working_bytes(self.count, self.largest) if self.averaging else 0
        return _FRAGMENTATION * max(swap, copied)

    def _layer(self, model: BertConfig, size: int) -> float:
        """What one layer keeps for its backward pass, in a micro-batch of `size`."""
        lengths, width = self.sample.lengths, self.width
        if not model.unpadded:
            lengths = np.full_like(lengths, lengths.max())
        gated = isinstance(model, ModernConfig)
        drops = getattr(model, "attention_dropout" if gated else "attention_probs_dropout_prob", 1)
        # Two norms' inputs, three products' inputs, the attention's inputs, and two dropout masks
        # or the attention's output. On a CPU, attention is always in fp32.
        attention = 4 if self.on_cpu else width
        whole = (8 + 2 * width + 2 * bool(drops)) * model.hidden_size
        split = (width + attention * (3 if drops else 4)) * model.hidden_size
        fused = self._fused and model.unpadded
        split += width * model.intermediate_size * (4 - (fused and width == 4) if gated else 2)
        per_weight = (1 if fused else 5 if model.unpadded else 12) if drops and self.on_cpu else 0
        each = split * lengths + per_weight * model.num_attention_heads * lengths**2
        return self.sample.largest(whole * lengths + each / self.shards, size)

    def _local(self, model: BertConfig, fsdp: bool = False) -> float:
        """The parameters on one rank."""
        tables, shards = _tables(model), self.config.parallel.tensor_parallel_size
        if self.shards > 1:
            layers = _layer_matrices(model)
            split = tables / shards + layers / (self.spec.team_size if fsdp else shards)
            return split + parameter_count(model) - tables - layers
        rest = self.spec.team_size if fsdp else 1
        return (parameter_count(model) - tables) / rest + tables / (shards if shards > 1 else rest)

    def _frozen_bytes(self, model: BertConfig, precision: str) -> float:
        tables = _tables(model) / self.config.parallel.tensor_parallel_size
        return 4 * tables + DTYPES[precision].itemsize * (self._local(model) - tables)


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
