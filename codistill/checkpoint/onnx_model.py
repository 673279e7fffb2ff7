"""An exported folder as one torch module, with the inputs and outputs that servers expect."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from codistill.checkpoint.loading import SavedModel
from codistill.errors import InputError, abridged, logger
from codistill.models.fallback_config import quiet_transformers
from codistill.models.task import TaskHead
from codistill.storage.files import read_json

_CLASSIFIER = "ForSequenceClassification"
_AFTER_LAST_ATTENTION = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "camembert", "electra"),
        "encoder.layer.{}.attention.output",
    ),
    "distilbert": "transformer.layer.{}.sa_layer_norm",
    "mpnet": "encoder.layer.{}.attention.LayerNorm",
}
"""In these families a classifier reads only the first token. No tokens mix from this module on."""


class ServedModel(nn.Module):
    """The model in `folder`, to which `saved` has been exported, as transformers computes it."""

    def __init__(self, saved: SavedModel, folder: Path) -> None:
        super().__init__()
        self.sentence_head = None
        if not saved.task_head and saved.source_files.json("modules.json"):
            try:
                self.sentence_head = _SentenceHead(saved)
            except InputError as error:
                logger.warning(
                    f"{error}. So the graph has no sentence_embedding, and sentence-transformers "
                    "must finish its output"
                )
        self.purpose = "" if self.sentence_head else _purpose(saved, folder)
        with quiet_transformers() as transformers:
            kind = getattr(transformers, f"AutoModel{self.purpose}")
            self.network, report = kind.from_pretrained(
                folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
            )
        missing = [n for n in report["missing_keys"] if self.purpose or not n.startswith("pooler.")]
        if missing:
            raise InputError(f"{saved.origin} lacks {abridged(sorted(missing))}, which ONNX needs")
        typed = ["token_type_ids"] if saved.config.token_types else []
        self.input_names = ["input_ids", "attention_mask", *typed]
        embedded = ["sentence_embedding"] if self.sentence_head else []
        self.output_names = ["logits" if self.purpose else "last_hidden_state", *embedded]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.input_names, inputs, strict=True))
        output = self.network(**given, return_dict=True)[self.output_names[0]]
        if self.sentence_head:
            return output, self.sentence_head(output, given["attention_mask"])
        return (output,)

    @property
    def gives_one_score(self) -> bool:
        return self.purpose == _CLASSIFIER and self.network.config.num_labels == 1

    @contextmanager
    def without_unread_tokens(self) -> Iterator[None]:
        """Spare a classifier most of its last layer. Its logits stay the same."""
        config = self.network.config
        with ExitStack() as stack:
            if self.purpose == _CLASSIFIER and config.model_type in _AFTER_LAST_ATTENTION:
                name = _AFTER_LAST_ATTENTION[config.model_type].format(config.num_hidden_layers - 1)
                module = self.network.base_model.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(_first_tokens))
            yield


class _SentenceHead(nn.Module):
    """From padded states to the embedding that `SentenceTransformer.encode` returns."""

    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        source, model = saved.source_files, saved.with_task(saved.own_task())
        settings = source.json("config_sentence_transformers.json")
        poolings = (source.json(f"{module}/config.json") for module in source.modules)
        if any((settings.get("prompts") or {}).values()) and any(
            each.get("include_prompt") is False for each in poolings
        ):
            raise InputError(f"{saved.origin} leaves its prompts out of its pooling")
        self.head, self.width = TaskHead(model.config), settings.get("truncate_dim")
        self.head.load_state_dict(
            {name: model.weights[f"task.{name}"] for name in self.head.state_dict()}
        )

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.unsqueeze(-1).to(states.dtype)
        pooled = torch.cat([_pooled(states, mask, mode) for mode in self.head.shape.pooling], -1)
        return self.head.embedding(pooled)[:, : self.width]


def _pooled(states: Tensor, mask: Tensor, mode: str) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -torch.inf).max(1).values
    count = mask.sum(1, keepdim=True).clamp(min=1)
    weights: dict[str, Callable[[], Tensor]] = {
        "cls": lambda: mask.cumsum(1) == 1,
        "lasttoken": lambda: mask.cumsum(1) == count,
        "mean": lambda: 1 / count,
        "mean_sqrt_len_tokens": lambda: count.rsqrt(),
        "weightedmean": lambda: mask.cumsum(1) / (count * (count + 1) / 2),
    }
    return (states * (mask * weights[mode]())).sum(1)


def _first_tokens(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each[:, :1] for each in inputs)


def _purpose(saved: SavedModel, folder: Path) -> str:
    if not saved.task_head:
        classes = str(read_json(folder / "config.json")["architectures"])
        return "" if "mlm" in saved.lacking_heads or "For" not in classes else "ForMaskedLM"
    if saved.task_head.purpose not in (_CLASSIFIER, "ForTokenClassification"):
        raise InputError(f"--format onnx cannot export {saved.origin}, which is {saved.task_head}")
    return str(saved.task_head.purpose)
