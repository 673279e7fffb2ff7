"""A second fork server, whose processes begin with torch imported and the device in place."""

import os
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import harness

PRELOAD = ["pretend_cuda.device", "pretend_cuda.hooks", "harness", *harness.PRELOAD]


class Server:
    def __init__(self, shim):
        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload(PRELOAD)
        # Before Python 3.12.8, a fork server does not inherit `sys.path`.
        path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        with mock.patch.dict(
            os.environ, PYTHONPATH=os.pathsep.join(path), PRETEND_CUDA_SHIM=str(shim)
        ):
            self._server.ensure_running()

    def forking(self):
        """Within this context, the ranks that the harness starts have the device."""
        connect = self._server.connect_to_new_process
        return mock.patch.object(forkserver, "connect_to_new_process", connect)
