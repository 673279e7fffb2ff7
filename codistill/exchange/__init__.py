"""Where a team's targets come from. Nothing here knows of BERT."""

from codistill.exchange.codistiller import Codistiller
from codistill.exchange.folder import SharedFolder

__all__ = ["Codistiller", "SharedFolder"]
