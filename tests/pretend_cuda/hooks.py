"""What runs first in a rank: the watch on its steps, and bugs to plant."""

import dataclasses
import os

import torch

from codistill.cli import main
from codistill.data.rows import Rows
from codistill.distributed.teams import split
from codistill.models.batch import Batch
from codistill.models.build import build_blank_model
from codistill.models.families import ClassicConfig
from codistill.parallel.replica import ParallelDims
from codistill.training.loop import Trainer
from pretend_cuda import syncs


def _check_device():
    """A fork server passes over a module that it cannot import."""
    assert torch.cuda.is_available(), "the fork server could not import pretend_cuda.device"


def run_command(rank, argv):
    _check_device()
    main(argv)


def watch_steps(rank, share_gpu=False, bug=None):
    _check_device()
    if share_gpu:
        os.environ["PRETEND_CUDA_UUID"] = "GPU-shared"
    if bug:
        bug()
    Trainer._step = syncs.recording()(Trainer._step)


def attend_with_split_heads(rank):
    """Every rank's heads get the same input. Returns their output, and the next random number."""
    _check_device()
    device, batch = torch.device("cuda", 0), Batch.pack(*Rows.filler())
    dims = ParallelDims(split(1, tensor_parallel_size=2), device, layer_shards=2)
    config = ClassicConfig(
        hidden_size=64, num_attention_heads=32, num_hidden_layers=1, vocab_size=9
    )
    attention = dims.place(build_blank_model(config)).layers[0].attention
    torch.manual_seed(0)
    qkv = torch.ones(len(batch.input_ids), 3, 16, 2, device=device)
    return attention(qkv, batch.to(device)).cpu().tolist(), torch.rand((), device=device).item()


# Planted bugs


def leave_positions_on_the_host():
    def to(self, device, inner=Batch.to):
        return dataclasses.replace(inner(self, device), positions=self.positions)

    Batch.to = to


def widen_offsets():
    def to(self, device, inner=Batch.to):
        return inner(dataclasses.replace(self, cu_seqlens=self.cu_seqlens.long()), device)

    Batch.to = to


def read_the_loss():
    def backward(loss, inner=torch.Tensor.backward):
        loss.item()
        inner(loss)

    torch.Tensor.backward = backward


def pin_nothing():
    torch.Tensor.pin_memory = lambda tensor: tensor


def save_without_waiting():
    torch.accelerator.synchronize = lambda: None
