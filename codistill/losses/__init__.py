"""Task and distillation losses. Nothing here knows of BERT or of teams."""

from codistill.losses.divergence import Divergence
from codistill.losses.fused import HeadLoss, head_loss, kd_loss
from codistill.losses.logits import Logits, Projection, dense

__all__ = ["Divergence", "HeadLoss", "Logits", "Projection", "dense", "head_loss", "kd_loss"]
