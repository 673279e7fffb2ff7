"""Stands in for a CUDA graph. As on a GPU, a replay runs no Python and uses the same memory.

So a number that was a Python value at the capture stays as it was, and a result that is not
written in place is lost.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only


def on_device(values):
    return any(getattr(each, "is_cuda", False) for each in tree_leaves(values))


class Graph(TorchDispatchMode):
    replayed = None
    """If it is a list, each replay adds its graph."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def capture_begin(self, pool, capture_error_mode):
        self.random_state, Graph.capturing = torch.get_rng_state(), self
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # A graph may end in a backward hook, after which autograd puts its mode back.
        self, kwargs = Graph.capturing, kwargs or {}
        schema = function._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [each.name for each in schema.arguments if each.is_write]
        targets = [t for name in written for t in tree_leaves(given.get(name)) if on_device(t)]
        self.overwritten += [(target, target.clone()) for target in targets]
        assert function.namespace != "c10d", f"{function} is inside a graph"
        result = function(*args, **kwargs)
        if not on_device((args, kwargs, result)) or function.is_view:
            return result
        assert written or on_device(result), f"{function} brings a value to the host in a graph"
        if "empty" in function.__name__:  # A real capture computes nothing, even with rubbish.
            return result.zero_()
        # A graph keeps a number from the host as it was.
        frozen = tree_map_only(torch.Tensor, _frozen, (args, kwargs))
        self.calls.append((function, *frozen, None if written else result))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        with torch.no_grad(), _disable_current_modes():
            while self.overwritten:
                target, values = self.overwritten.pop()
                target.data.copy_(values)
        torch.set_rng_state(self.random_state)

    def replay(self):
        if self.replayed is not None:
            self.replayed.append(self)
        with torch.no_grad(), _disable_current_modes(), torch.autocast("cuda", enabled=False):
            for function, args, kwargs, places in self.calls:
                result = function(*args, **kwargs)
                for place, values in zip(tree_leaves(places), tree_leaves(result), strict=False):
                    if place is not None:
                        place.data.copy_(values)


def _frozen(tensor):
    assert tensor.is_cuda or tensor.numel() <= 1, "a graph reads a tensor on the host"
    return tensor if tensor.is_cuda else tensor.clone()
