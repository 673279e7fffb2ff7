"""The names of the forms in which weights and logits travel."""

from typing import Literal

WeightFormat = Literal["fp32", "bf16", "int8"]
Payload = Literal["dense", "topk", "sampled"]
