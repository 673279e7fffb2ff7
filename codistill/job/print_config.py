"""A run's settings as TOML, each with its origin. The text serves as a recipe."""

import json
from typing import Any

from codistill.config import TrainConfig
from codistill.options.fields import is_part, members, offered, values, withheld
from codistill.options.layers import DEFAULT, Layer, Settings

# A recipe cannot give the first two, and the others say what this command is to do.
_NOT_FOR_RECIPES = ("recipe", "dialect", "print_config", "dry_run", "gpus", "link_mbps")
_COMMENT_COLUMN = 44


def as_toml(config: TrainConfig) -> str:
    every = values(config) | {"num_teams": config.num_teams}
    idle = Settings(type(config), [Layer(DEFAULT, every)]).idle()
    if "distillation_loss" not in idle:
        every["distillation_loss"] = config.distill.loss_name
    lines = []
    for member in members(config):
        own = offered(member.type) if is_part(member) else [member.name]
        names = [name for name in own if name not in withheld(config)]
        if names and is_part(member):
            lines += ["", f"# {member.type.__doc__}"]
        for name in names:
            value, comment = every[name], config.origin(name).name
            if name in idle:
                comment += f"; it applies only {idle[name].words}"
            if value in (None, (), ""):
                line = f"# {name} is not set"
            else:
                line = "# " * (name in _NOT_FOR_RECIPES) + f"{name} = {_toml(value)}"
            lines.append(f"{line:{_COMMENT_COLUMN}}  # {' '.join(comment.split())}")
    return "\n".join(lines)


def _toml(value: Any) -> str:
    """For these types, TOML's syntax is JSON's."""
    return json.dumps(value, default=str, ensure_ascii=False)
