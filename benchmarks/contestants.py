"""The training steps that `throughput.py` compares. Each is built in a process of its own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from limit import products_alone
from torch import Tensor
from work import RATE, Work, trial_of

from codistill.data.rows import Rows
from codistill.distributed.host import reuse_freed_memory
from codistill.models.build import build_model
from codistill.models.config import ModernConfig
from codistill.ops.cpu.matmul import PREFERS_ONEDNN
from codistill.optim.precision import DTYPES, autocast

Step = Callable[[Rows], Callable[[], object]]
"""It puts a batch on the device, as a loader would have, and returns the work that is timed."""


class Setting(NamedTuple):
    work: Work
    codistilling: bool
    precision: str


def ours(setting: Setting, device: torch.device, **flags: Any) -> Step:
    """The trainer's own step, with clipping. Codistilling, it needs a second rank to swap with."""
    mode = "original" if setting.codistilling else "none"
    flags |= {"online_distillation": mode, "distillation_steps": 1 << 30}
    trial = trial_of(build_model(setting.work.config), setting.precision, device, **flags)
    return lambda rows: partial(trial.module.step, trial.batch(rows), RATE)


def theirs(setting: Setting, device: torch.device, tuned: bool, attention: str = "sdpa") -> Step:
    """transformers' model with fused AdamW, and no clipping.

    `tuned` is the best that a skilled user could make of it: the head only at masked positions,
    the layers and the losses compiled, no mask where nothing is padded, and the trainer's
    allocator setting and matrix library.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    work, modern = setting.work, isinstance(setting.work.config, ModernConfig)
    kind = transformers.ModernBertConfig if modern else transformers.BertConfig
    config = kind(**work.config.to_json() | {"pad_token_id": 0}, attn_implementation=attention)
    with device:
        model = getattr(transformers, work.config.architecture)(config).train()
    peer = copy.deepcopy(model).eval().requires_grad_(False) if setting.codistilling else None
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    if tuned:
        reuse_freed_memory()
        for each in filter(None, (model, peer)):
            for layer in each.model.layers if modern else each.bert.encoder.layer:
                layer.compile()
    if tuned and device.type == "cpu" and PREFERS_ONEDNN:
        torch.set_float32_matmul_precision("medium")
    loss_of = torch.compile(_loss) if tuned else _loss

    def predict(model: Any, inputs: dict[str, Tensor], masked: Tensor) -> list[Tensor]:
        states = model.base_model(**inputs)
        hidden = states[0].flatten(0, 1)[masked if tuned else slice(None)]
        heads = [model.decoder(model.head(hidden))] if modern else model.cls(hidden, states[1])
        return list(heads)

    def load(rows: Rows) -> Callable[[], None]:
        tokens, segments, lengths, labels, pairs = (torch.tensor(a, device=device) for a in rows)
        masked = torch.tensor((rows.labels.ravel() >= 0).nonzero()[0], device=device)
        inputs = {"input_ids": tokens} | ({} if modern else {"token_type_ids": segments})
        if work.padding or not tuned:
            inputs["attention_mask"] = torch.arange(work.length, device=device) < lengths[:, None]
        answers = [labels.flatten()[masked if tuned else slice(None)], pairs]
        return partial(step, inputs, masked, answers)

    def step(inputs: dict[str, Tensor], masked: Tensor, answers: list[Tensor]) -> None:
        with autocast(device, setting.precision):
            own = predict(model, inputs, masked)
            targets = [] if peer is None else predict(peer, inputs, masked)
            loss = loss_of(own, answers, targets, None if tuned else masked)
        del own, targets
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return load


def theirs_on_onednn(setting: Setting, device: torch.device) -> Step:
    """The tuned one on oneDNN, to show whether it helps where the trainer does not choose it.

    With AMX or on a GPU this setting rounds, so there it is no longer fp32.
    """
    torch.set_float32_matmul_precision("medium")
    return theirs(setting, device, tuned=True)


def _loss(
    own: list[Tensor], answers: list[Tensor], targets: list[Tensor], masked: Tensor | None
) -> Tensor:
    """`masked` picks the rows to distil, if the first head has a row for every token."""
    losses = [
        F.cross_entropy(logits, right, ignore_index=-1)
        for logits, right in zip(own, answers, strict=False)
    ]
    if targets and masked is not None:
        own, targets = ([heads[0][masked], *heads[1:]] for heads in (own, targets))
    losses += [_kl(logits, target) for logits, target in zip(own, targets, strict=False)]
    return torch.stack(losses).sum()


def _kl(own: Tensor, theirs: Tensor) -> Tensor:
    logs = theirs.float().log_softmax(1), own.float().log_softmax(1)
    return F.kl_div(*logs, log_target=True, reduction="batchmean")


def limit(setting: Setting, device: torch.device) -> Step:
    reuse_freed_memory()
    dtype = DTYPES[setting.precision]
    step = products_alone(setting.work.config, setting.codistilling, dtype, device)
    return lambda rows: partial(step, rows)


CONTESTANTS: dict[str, Callable[[Setting, torch.device], Step]] = {
    "ours": ours,
    "replayed": partial(ours, compile=True),
    "stock": partial(theirs, tuned=False),
    "strongest": partial(theirs, tuned=True),
    "flash": partial(theirs, tuned=True, attention="flash_attention_2"),
    "flex": partial(theirs, tuned=True, attention="flex_attention"),
    "onednn": theirs_on_onednn,
    "limit": limit,
}
