"""Where a team's targets come from. Nothing here knows of BERT."""

from codistill.exchange.codistiller import Codistiller

__all__ = ["Codistiller"]
