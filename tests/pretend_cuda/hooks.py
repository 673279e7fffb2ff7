"""What runs first in a rank: the watch on its steps, and bugs to plant."""

import dataclasses
import json
import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from codistill.cli import main
from codistill.data.rows import Rows
from codistill.distributed.teams import split
from codistill.models.batch import Batch
from codistill.models.build import build_blank_model
from codistill.models.families import ClassicConfig
from codistill.ops import best_ops, ops_for
from codistill.ops.reference import Heads
from codistill.ops.replay import _Recording
from codistill.parallel import gradients
from codistill.parallel.replica import ParallelDims
from codistill.spec import execution
from codistill.training.loop import Trainer
from pretend_cuda import graph, syncs

_LAUNCHES = "launches: "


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
    gradients.BUCKET_ELEMENTS = 1
    # A job that asks is replayed, with torch's kernels and our stand-ins.
    execution.why_not_triton = lambda device: None
    execution.Execution.ops = lambda self, device: best_ops(device)
    Trainer._step = syncs.recording()(Trainer._step)


class _Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if graph.on_device((args, result)) and not function.is_view:
            self.names.append(str(function))
        return result


def watch_launches(rank):
    """Print each step's operations: those in the graphs that it replays, and those outside."""
    watch_steps(rank)
    seen = set()

    def step(self, lr, inner=Trainer._step):
        graph.Graph.replayed = graphs = []
        sent = self.train_module.codistiller.bytes_sent
        with _Launches() as outside:
            inner(self, lr)
        launches = {
            "graphs": [[str(function) for function, *_ in each.calls] for each in graphs],
            "outside": outside.names,
            "shape": self.last_batch.shape,
            "captures": not seen.issuperset(graphs),
            "swaps": self.train_module.codistiller.bytes_sent > sent,
        }
        seen.update(graphs)
        print(_LAUNCHES + json.dumps(launches), flush=True)

    Trainer._step = step


def printed_launches(output):
    lines = (line for line in output.splitlines() if line.startswith(_LAUNCHES))
    return [json.loads(line.removeprefix(_LAUNCHES)) for line in lines]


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
    heads = Heads(attention.heads, dropout=0.5, part=attention.part)
    projection = torch.nn.Linear(1, 3 * 32, device=device)
    x = torch.ones(len(batch.input_ids), 1, device=device)
    context = ops_for(x).attention(x, [projection], heads, batch.to(device))
    return context.cpu().tolist(), torch.rand((), device=device).item()


# Planted bugs


def leave_positions_on_the_host():
    def to(self, device, inner=Batch.to):
        return dataclasses.replace(inner(self, device), positions=self.positions)

    Batch.to = to


def widen_offsets():
    def to(self, device, inner=Batch.to):
        moved = inner(self, device)
        return dataclasses.replace(moved, cu_seqlens=moved.cu_seqlens.long())

    Batch.to = to


def read_the_loss():
    def backward(loss, inner=torch.Tensor.backward):
        loss.item()
        inner(loss)

    torch.Tensor.backward = backward


def forget_new_inputs():
    _Recording.replay = lambda self, _, inner=_Recording.replay: inner(self, self.inputs)


def fail_to_capture():
    graph.Graph.capture_begin = lambda *_, **__: 1 / 0


def pin_nothing():
    torch.Tensor.pin_memory = lambda tensor: tensor


def save_without_waiting():
    torch.accelerator.synchronize = lambda: None
