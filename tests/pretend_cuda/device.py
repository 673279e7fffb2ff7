"""Importing this module, before torch, gives the process a pretend CUDA device for good."""

import ctypes
import os
from contextlib import nullcontext
from types import SimpleNamespace

# torch looks for a CUDA backend once, while it is imported.
shim = ctypes.CDLL(os.environ["PRETEND_CUDA_SHIM"])

import torch  # noqa: E402
import torch._dynamo  # noqa: E402  It must not find a GPU, or it would look for CUDA's bindings.
import torch.distributed as dist  # noqa: E402

from pretend_cuda import flash, graph, syncs  # noqa: E402

GPU = torch.device("cuda", 0)
COLLECTIVES = """allreduce_ broadcast_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ send recv_""".split()  # noqa: SIM905


def returning(value):
    return lambda *args, **kwargs: value


def class_making(make):
    """transformers names these in annotations such as `Stream | None`, which need a class."""
    return type("Pretend", (), {"__new__": lambda *args, **kwargs: make()})


def properties(device=None):
    """Each process sees one GPU. It is its own, unless $PRETEND_CUDA_UUID names a shared one."""
    uuid = os.environ.get("PRETEND_CUDA_UUID", f"GPU-{os.getpid()}")
    return SimpleNamespace(uuid=uuid, name="Pretend A100", major=8, minor=0, total_memory=80 << 30)


def patch_runtime():
    """Replace what calls CUDA's Python bindings, which a CPU build lacks."""
    cuda = torch.cuda
    cuda._initialized = True
    # Dynamo needs each name to have a function of its own.
    cuda._lazy_init, cuda.set_device = returning(None), returning(None)
    torch.accelerator.set_device_index = returning(None)
    cuda.is_available, cuda.is_bf16_supported = returning(True), returning(True)
    cuda.device_count, torch.accelerator.device_count = returning(1), returning(1)
    cuda.current_device = returning(GPU.index)
    cuda.max_memory_allocated = returning(0)
    cuda.get_device_properties = properties
    cuda.is_current_stream_capturing = returning(False)
    cuda.CUDAGraph, cuda.graph_pool_handle, cuda.empty_cache = graph.Graph, object, returning(None)
    cuda.current_stream = returning(torch.Stream(GPU))
    cuda.Stream = class_making(cuda.current_stream)
    cuda.Event = class_making(lambda: torch.Event(GPU))
    cuda.synchronize = lambda device=None: torch.Stream(GPU).synchronize()
    cuda.stream, cuda.device = returning(nullcontext()), returning(nullcontext())
    # The kernels draw from the CPU's generator.
    cuda.manual_seed = cuda.manual_seed_all = torch.default_generator.manual_seed
    cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.backends.cuda.is_flash_attention_available = returning(True)
    # On the caller's thread, a sync in the backward pass is traced to its step.
    torch.autograd.set_multithreading_enabled(False)


def patch_storage():
    """FSDP frees and regrows its parameters' storage."""

    def resize_(storage, size, on_host=torch.UntypedStorage.resize_):
        if storage.device != GPU:
            return on_host(storage, size)
        shim.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.resize_ = resize_


def patch_distributed():
    """The backend "cpu:gloo,cuda:gloo" stands for Gloo with NCCL, and "gloo" for Gloo alone."""

    def from_the_host_in_gloo(move):
        def checked(group, tensors, *args):
            if tensors[0].is_cuda and dist.get_backend(group) == "gloo":
                raise RuntimeError("Gloo sends and receives host tensors only")
            return move(group, tensors, *args)

        return checked

    for name in COLLECTIVES:
        shim.run_collective_on_host(name.encode())
    dist.get_default_backend_for_device = returning("gloo")
    dist.ProcessGroup.send = from_the_host_in_gloo(dist.ProcessGroup.send)
    dist.ProcessGroup.recv = from_the_host_in_gloo(dist.ProcessGroup.recv)
    dist.Logger.set_runtime_stats_and_log = returning(None)  # DDP's timer needs CUDA's events.


patch_runtime()
patch_storage()
patch_distributed()
shim.set_sync_listener(syncs.listener)
# The shim runs a CUDA operator by its CPU kernel, and flash attention has none.
kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_flash_attention_forward", flash.forward, "CPU")
kernels.impl("_flash_attention_backward", flash.backward, "CPU")
