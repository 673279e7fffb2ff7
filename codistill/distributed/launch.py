"""Starting a job's ranks on this machine, for a user who did not run torchrun."""

import logging
import os
import sys
from collections.abc import Sequence

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from codistill.distributed.host import available_cores
from codistill.errors import MEMORY_REMEDY, logger


def launch_locally(argv: Sequence[str], ranks: int) -> None:
    """`argv` begins with the name of the command."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // ranks)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    flags = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    ]
    arguments = torchrun.parse_args([*flags, "--module", "codistill"])
    arguments.training_script_args += argv  # Past torchrun's parser, which takes abbreviations.
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:  # Otherwise the ranks have said why themselves.
            killed = failure.signal_name() == "SIGKILL"
            hint = f". If that was for lack of memory, {MEMORY_REMEDY}" * killed
            logger.error(f"error: rank {rank} was ended by {failure.signal_name()}{hint}")
        sys.exit(max(1, failure.exitcode))
    except SignalException as error:
        sys.exit(128 + error.sigval)
