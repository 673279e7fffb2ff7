"""A pretend CUDA device, on which a CPU build of torch takes the CUDA branches with real values.

Tensors report `cuda:0` and follow CUDA's dispatch and autocast, but CPU kernels do their work.
As on a GPU, mixing devices is an error, new memory holds rubbish, and a non-blocking copy to the
host is complete only once the host has waited. Every such wait, a host sync, is reported.

It cannot show NCCL, races between streams, CUDA's own kernels, Triton's, memory or speed. Every
collective works and none counts as a sync, though Gloo on a real GPU lacks some and waits in all.

    shim.cpp   the device's memory, operators and streams
    build.py   compiles the shim
    server.py  forks processes that have the device
    device.py  loads the shim and patches `torch.cuda`; only that server imports it
    flash.py   stands in for flash attention
    syncs.py   records host syncs
    hooks.py   watches steps and plants bugs
    graph.py   stands in for a CUDA graph

The shim must be loaded before torch is, so this file imports nothing.
"""
