"""Hooks for a rank, which print the kernels that each step launches and the graphs it compiles."""

import json
from collections import Counter
from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from codistill.spec import run as spec
from codistill.training.loop import Trainer
from pretend_cuda import hooks

KERNELS, GRAPH = "kernels: ", "graph: "
_NO_WORK = ("empty", "_unsafe_view", "record_stream", "is_pinned")


def printed(output, prefix):
    return [
        json.loads(line[len(prefix) :]) for line in output.splitlines() if line.startswith(prefix)
    ]


class _Counting(TorchDispatchMode):
    """Each operator that computes or copies on the device is one, even if it takes a list."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        on_device = any(getattr(each, "is_cuda", False) for each in tree_leaves((args, result)))
        if on_device and not function.is_view and not any(word in name for word in _NO_WORK):
            self.counts[name] += 1
        return result


def count_kernels(rank):
    hooks.watch_steps(rank)
    spec.check_compiler = lambda device: None  # There is no Triton here.
    torch.compile = partial(_compile, inner=torch.compile)

    def step(self, lr, inner=Trainer._step):
        with _Counting() as mode:
            inner(self, lr)
        print(KERNELS + json.dumps(mode.counts), flush=True)

    Trainer._step = step


def _compile(function, inner, dynamic, mode=None):
    if mode != "reduce-overhead":
        return function
    return inner(
        function, backend=aot_autograd(fw_compiler=_capture), dynamic=dynamic, fullgraph=True
    )


def _capture(graph, inputs):
    """Refuses what a CUDA graph cannot hold. Running the result counts as one launch."""
    for node in graph.graph.nodes:
        for value in tree_leaves(node.meta.get("val")):
            assert not isinstance(value, torch.SymInt), f"{node} has a size that changes"
            on_host = isinstance(value, torch.Tensor) and not value.is_cuda
            assert not on_host, f"{node} is on the host"
    print(GRAPH + json.dumps(len(graph.graph.nodes)), flush=True)

    def replay(*arguments):
        torch.zeros((), device="cuda")
        with _disable_current_modes():
            return graph(*arguments)

    return make_boxed_func(replay)
