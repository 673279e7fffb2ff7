"""Replaying a function as CUDA graphs, so that the host launches it once and not kernel by kernel.

Such a function may read only its inputs and tensors that outlive it, and must leave its results in
such tensors or return them. Its Python runs once for each shape, and never again.
"""

import dataclasses
import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_capturing: list["_Recording"] = []


def uncaptured(action: Callable[[], object]) -> None:
    """Do something that a graph cannot hold, such as a collective, on tensors that exist already.

    In a replayed function this ends one graph and begins the next, and is done between the two.
    """
    if _capturing:
        _capturing[-1].interrupt(action)
    else:
        action()


class Replayed:
    """The first call runs eagerly, which compiles the kernels, so no step is spent on a warm-up.

    What a call returns is valid until the next one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self._called = function, False
        self._recordings: dict[Hashable, _Recording] = {}
        self._stream, self._largest = torch.cuda.Stream(), -1

    def __call__(self, *inputs: Any) -> Any:
        """Tensors may be in dataclasses and dicts. Any other new value causes a new capture."""
        if not self._called:
            self._called = True
            with self._on_own_stream():
                return self.function(*inputs)
        leaves = list(_leaves(inputs))
        key = tuple(each.shape if isinstance(each, Tensor) else each for each in leaves)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if key not in self._recordings:
            self._recordings[key] = self._capture(inputs, sum(map(torch.numel, tensors)))
        return self._recordings[key].replay(tensors)

    def _capture(self, inputs: tuple[Any, ...], size: int) -> "_Recording":
        if size > self._largest:
            # Smaller shapes fit in the memory of larger ones, but not the other way round.
            torch.cuda.synchronize()
            self._recordings.clear()
            gc.collect()  # A graph that the collector destroyed during a capture would spoil it.
            torch.cuda.empty_cache()
            self._pool, self._largest = torch.cuda.graph_pool_handle(), size
        inputs = _cloned(inputs)
        recording = _Recording([t for t in _leaves(inputs) if isinstance(t, Tensor)], self._pool)
        with self._on_own_stream(), recording.capturing():
            recording.result = self.function(*inputs)
        return recording

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """CUDA cannot capture on the default stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)


class _Recording:
    def __init__(self, inputs: list[Tensor], pool: Any) -> None:
        self.inputs, self.pool = inputs, pool
        self.pieces: list[Callable[[], object]] = []
        self.result: Any = None

    def replay(self, inputs: list[Tensor]) -> Any:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        for piece in self.pieces:
            piece()
        return self.result

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self._begin()
        _capturing.append(self)
        try:
            yield
        finally:
            _capturing.pop()
            self._end()

    def interrupt(self, action: Callable[[], object]) -> None:
        self._end()
        self.pieces.append(action)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as the one that writes snapshots, may use the GPU meanwhile.
        self._graph.capture_begin(self.pool, capture_error_mode="thread_local")
        self.pieces.append(self._graph.replay)

    def _end(self) -> None:
        with warnings.catch_warnings():  # Two actions may have no kernel between them.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()


def _parts(value: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def _leaves(value: Any) -> Iterator[Any]:
    if (parts := _parts(value)) is None:
        yield value
    for name, part in (parts or {}).items():
        yield name
        yield from _leaves(part)


def _cloned(value: Any) -> Any:
    if (parts := _parts(value)) is None:
        return value.clone() if isinstance(value, Tensor) else value
    parts = {name: _cloned(part) for name, part in parts.items()}
    return tuple(parts.values()) if isinstance(value, tuple) else type(value)(**parts)
