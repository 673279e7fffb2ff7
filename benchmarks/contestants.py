"""The training steps that `throughput.py` compares. Each is built in a process of its own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from limit import products_alone
from torch import Tensor
from work import RATE, Work, train_module_for

from codistill.data.rows import Rows
from codistill.models.batch import Batch
from codistill.models.config import ModernConfig
from codistill.optim.precision import DTYPES, autocast
from codistill.trainer.train_module import StepBatch
from codistill.utils.host import reuse_freed_memory

Step = Callable[[Rows], None]


class Setting(NamedTuple):
    work: Work
    codistilling: bool
    precision: str


def ours(setting: Setting, device: torch.device, compile: bool = False) -> Step:
    """The trainer's own step, with clipping. Codistilling, it needs a second rank to swap with."""
    mode = "original" if setting.codistilling else "none"
    flags = {"online_distillation": mode, "distillation_steps": 1 << 30, "compile": compile}
    train_module = train_module_for(setting.work, setting.precision, device, **flags)

    def step(rows: Rows) -> None:
        train_module.step(StepBatch([Batch.pack(*rows).to(device)]), RATE)

    return step


def theirs(setting: Setting, device: torch.device, tuned: bool) -> Step:
    """transformers' model with SDPA and fused AdamW, and no clipping.

    `tuned` is the best that a skilled user could make of it: the head only at masked positions,
    every layer compiled, no mask where nothing is padded, and the trainer's allocator setting.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    work, modern = setting.work, isinstance(setting.work.config, ModernConfig)
    kind = transformers.ModernBertConfig if modern else transformers.BertConfig
    config = kind(**work.config.to_json() | {"pad_token_id": 0}, attn_implementation="sdpa")
    with device:
        model = getattr(transformers, work.config.architecture)(config).train()
    peer = copy.deepcopy(model).eval().requires_grad_(False) if setting.codistilling else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    if tuned:
        reuse_freed_memory()
        for each in filter(None, (model, peer)):
            for layer in each.model.layers if modern else each.bert.encoder.layer:
                layer.compile()

    def predict(model: Any, inputs: dict[str, Tensor], masked: Tensor) -> list[Tensor]:
        states = model.base_model(**inputs)
        hidden = states[0].flatten(0, 1)[masked if tuned else slice(None)]
        heads = [model.decoder(model.head(hidden))] if modern else model.cls(hidden, states[1])
        return list(heads)

    def step(rows: Rows) -> None:
        tokens, segments, lengths, labels, pairs = (torch.tensor(a, device=device) for a in rows)
        masked = torch.tensor((rows.labels.ravel() >= 0).nonzero()[0], device=device)
        inputs = {"input_ids": tokens} | ({} if modern else {"token_type_ids": segments})
        if work.padding or not tuned:
            inputs["attention_mask"] = torch.arange(work.length, device=device) < lengths[:, None]
        answers = labels.flatten()[masked if tuned else slice(None)], pairs
        with autocast(device, setting.precision):
            own = predict(model, inputs, masked)
            losses = [
                F.cross_entropy(logits, right, ignore_index=-1)
                for logits, right in zip(own, answers, strict=False)
            ]
            if peer is not None:
                targets = predict(peer, inputs, masked)
                if not tuned:
                    own[0], targets[0] = own[0][masked], targets[0][masked]
                losses += map(_kl, own, targets)
                del targets
        del own
        torch.stack(losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def theirs_on_onednn(setting: Setting, device: torch.device) -> Step:
    """The tuned one, on the library that the trainer chooses for AMD's processors.

    With AMX or on a GPU this setting rounds, so there it is no longer fp32.
    """
    torch.set_float32_matmul_precision("medium")
    return theirs(setting, device, tuned=True)


def _kl(own: Tensor, theirs: Tensor) -> Tensor:
    logs = theirs.float().log_softmax(1), own.float().log_softmax(1)
    return F.kl_div(*logs, log_target=True, reduction="batchmean")


def limit(setting: Setting, device: torch.device) -> Step:
    reuse_freed_memory()
    dtype = DTYPES[setting.precision]
    return products_alone(setting.work.config, setting.codistilling, dtype, device)


CONTESTANTS: dict[str, Callable[[Setting, torch.device], Step]] = {
    "ours": ours,
    "compiled": partial(ours, compile=True),
    "stock": partial(theirs, tuned=False),
    "strongest": partial(theirs, tuned=True),
    "onednn": theirs_on_onednn,
    "limit": limit,
}
