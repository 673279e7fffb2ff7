"""The accelerators that we know, by their makers' data sheets."""

import re
from typing import TYPE_CHECKING, NamedTuple

from codistill.errors import InputError

if TYPE_CHECKING:
    import torch


class Card(NamedTuple):
    name: str
    teraflops: int
    """Of dense products in half precision."""
    gibibytes: int
    """What is left for programs, rounded down."""
    nvidia: bool = True


# A name stands for the first of these whose words it has.
CARDS = (
    Card("A100-40GB", 312, 39),
    Card("A100", 312, 79),
    Card("H100-PCIe", 756, 79),
    Card("H100-NVL", 835, 93),
    Card("H100", 989, 79),
    Card("H200-NVL", 835, 139),
    Card("H200", 989, 139),
    Card("B200", 2250, 178),
    Card("L4", 121, 22),
    Card("L40S", 362, 44),
    Card("MI300X", 1307, 191, nvidia=False),
)


def find_card(name: str) -> Card | None:
    name = re.sub(r"(\d+) ?g(i?b)?\b", r"\1gb", name.lower())
    words = set(re.findall(r"[a-z\d]+", name))
    return next((card for card in CARDS if words >= set(card.name.lower().split("-"))), None)


def read_gpus(text: str) -> tuple[int | None, Card]:
    """From `16xH100`, or Slurm's `h100:16`. The number may be left out."""
    count, name = None, text
    if found := re.match(r"\s*(\d{1,6})\s*[x×* ]", text, re.I):
        count, name = int(found[1]), text[found.end() :]
    elif found := re.search(r"[x×*:]\s*(\d{1,6})\s*$", text, re.I):
        count, name = int(found[1]), text[: found.start()]
    card, size = find_card(name), re.search(r"(\d+) ?g", name, re.I)
    if not card or count == 0 or (size and abs(int(size[1]) / card.gibibytes - 1) > 0.1):
        known = ", ".join(f"{each.name} ({each.gibibytes} GiB)" for each in CARDS)
        raise InputError(f"--gpus {text} must be a number and a card, as in 16xH100: {known}")
    return count, card


def peak_flops(device: "torch.device", precision: str) -> float | None:
    """Operations a second, or None where that is not known."""
    import torch

    if device.type != "cuda" or precision == "fp32":
        return None
    card = find_card(torch.cuda.get_device_name(device))
    return card and card.teraflops * 1e12
