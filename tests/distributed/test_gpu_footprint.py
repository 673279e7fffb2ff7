"""The memory that is planned for a GPU's passes, against what their code allocates at full size.

The tensors are fake and Triton's kernels do nothing, so this needs no GPU, and cannot show what
CUDA's allocator wastes.
"""

import sys
import weakref
from collections import defaultdict
from unittest.mock import MagicMock

import pytest
import torch
from harness import Ranks, flags
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from codistill.cli.train import parse_train_config
from codistill.losses import Term, head_loss, logits
from codistill.models.batch import Batch
from codistill.models.build import build_meta_model
from codistill.ops import choose_ops
from codistill.ops.cuda import ops as cuda_ops
from codistill.optim.parameters import Parameters
from codistill.plan import footprint
from codistill.spec.run import build_run_spec
from codistill.training.builders import hidden_matrices
from codistill.training.trial import random_rows


class Allocations(TorchDispatchMode):
    def __init__(self, held):
        super().__init__()
        self.held = [each.untyped_storage() for each in held]
        self.live, self.peak = dict.fromkeys(map(id, self.held), 0), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if id(storage := each.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def idle_kernels():
    import torch._dynamo  # It must not find the stand-in.

    def jit(function=None, **options):
        return defaultdict(lambda: lambda *args, **kwargs: None) if function else jit

    triton = MagicMock(jit=jit, cdiv=lambda a, b: 1)
    triton.next_power_of_2 = lambda n: 1 << (n - 1).bit_length()
    sys.modules.update({"triton": triton, "triton.language": triton.language})
    from codistill.ops.cuda.triton_ops import TritonOps

    cuda_ops._add_product = lambda *args: None
    logits.CPU_CHUNK = logits.ACCELERATOR_CHUNK
    choose_ops(torch.device("cpu"), TritonOps())
    assert TritonOps.loss_chunks == footprint._TRITON_CHUNKS


def compare(rank, words, most):
    spec = build_run_spec(parse_train_config(words), 1, torch.device("meta"))
    config, length = spec.models.configs[0], spec.data.max_length
    batch = Batch.pack(*random_rows(0, spec.config.data.train_batch_size, length, 100))
    kind = type(build_meta_model(config))
    idle_kernels()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = kind(config)
        model.checkpoint_activations = spec.config.runtime.checkpoint_activations
        own = Parameters(dict(model.named_parameters()), hidden_matrices(model), torch.bfloat16)
        with own.lowered(), Allocations([own.values, own.gradients, own._lowered]) as real:
            with torch.autocast("cpu", torch.bfloat16):
                scores = model(batch)["mlm"]
            terms = [Term.of_labels(batch.labels["mlm"], 1.0)]
            head_loss(scores, terms, torch.ones(()), final=True).total.backward()
    planned = footprint.Footprint(spec, 0, on_cpu=False)._passes(len(batch.input_ids))
    assert 1 < planned / footprint._FRAGMENTATION / real.peak < most, (planned, real.peak)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "recomputes", "most"),
    [("modern-base", False, 1.2), ("base", False, 1.2), ("modern-base", True, 1.6)],
)
def test_the_plan_is_a_little_above_what_is_allocated(base_options, run, model, recomputes, most):
    options = base_options | {"config_file": model, "checkpoint_activations": recomputes}
    options |= {"train_batch_size": 2048, "max_steps": 100, "precision": "bf16"}
    words = flags(**options, output_dir=run, dry_run=True, gpus="1xH100", compile=True)
    Ranks(1, compare, words, most).succeeds()
