"""The only branch on the way in which teams average their weights."""

from codistill.config import TrainConfig
from codistill.sync.base import Averaging
from codistill.sync.bucket import BucketAveraging
from codistill.sync.diloco import PlainAveraging
from codistill.sync.streaming import StreamingAveraging


def choose_averaging(config: TrainConfig) -> Averaging | None:
    outer, folder = config.diloco, config.distill.folder
    job = outer, config.num_teams, config.job_teams[0], folder
    if not outer.every:
        return None
    if folder:
        return BucketAveraging(*job)
    if outer.bits:
        return StreamingAveraging(*job)
    return PlainAveraging(*job)
