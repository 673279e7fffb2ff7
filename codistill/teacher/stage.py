"""Running a teacher, or some of its layers."""

import torch
from torch import Tensor, nn

from codistill.models.base import Bert
from codistill.models.batch import Batch
from codistill.optim.precision import DTYPES, autocast
from codistill.teacher.output import TeacherOutput


class Stage:
    """The first stage also embeds the tokens, and the last also runs the heads."""

    def __init__(
        self, model: Bert, precision: str, index: int = 0, stages: int = 1, states: bool = False
    ) -> None:
        """Takes over `model`, and lets go of the weights that other stages use.

        Do that while it is on the meta device, and they never take any memory. With `states`, or
        if the model has no head, it gives the encoder's last states too.
        """
        self.states = states or not model.heads
        self.model, self.precision = model.requires_grad_(False).eval(), precision
        depth = len(model.layers)
        self.layers = range(depth * index // stages, depth * (index + 1) // stages)
        self.first, self.last = index == 0, index == stages - 1
        for n in set(range(depth)) - set(self.layers):
            model.layers[n] = nn.Identity()
        if not self.first:
            model.register_module("words", None)
        if stages > 1 and "mlm" in model.heads:  # The students apply the decoder.
            model.mlm.decoder = None
        in_fp32 = set(model.task.modules() if model.task else ())
        for module in set(model.modules()) - in_fp32:  # Autocast would do the same at every step.
            if isinstance(module, nn.Linear) and model.config.unpadded:
                module.to(DTYPES[precision])

    @torch.no_grad()
    def encode(self, batch: Batch, x: Tensor | None = None) -> Tensor:
        """`x` is the previous stage's result."""
        with autocast(batch.input_ids.device, self.precision):
            x = self.model.embed(batch) if x is None else x
            return self.model.encode(x, batch, self.layers)

    @torch.no_grad()
    def predict(self, batch: Batch, x: Tensor | None = None) -> TeacherOutput:
        model = self.model
        with autocast(batch.input_ids.device, self.precision):
            if model.config.unpadded:
                x = model.embed(batch) if x is None else x
                output = model.finish(x, batch, self.layers, self.states)
            elif model.config.task:
                output = model(batch, self.states)
            elif model.heads:
                output = {"logits": model(batch)["mlm"]}
            else:
                output = {"states": model.final_states(batch.at_all_tokens())}
        dtype = DTYPES[self.precision]
        return {name: each if name == "task" else each.to(dtype) for name, each in output.items()}
