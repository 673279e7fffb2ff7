"""The logs that older trainers' tools read: MLPerf's lines, and DLLogger's file."""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from codistill.errors import notice
from codistill.storage import writing
from codistill.training.options import TrainOptions
from codistill.training.schedule import Schedule


class Listener(Protocol):
    def write(self, step: int, values: dict[str, Any]) -> None: ...

    def finish(self, step: int) -> None: ...


def listeners(options: TrainOptions, phase_start: int) -> list[Listener]:
    found: list[Listener] = [_DLLogger(options.json_summary)] if options.json_summary else []
    if options.mlperf_log:
        try:
            from mlperf_logging import mllog
        except ImportError:
            notice("for MLPerf's log lines, install codistill's 'mlperf' extra")
        else:
            found.append(_MLPerf(mllog.get_mllogger(), options, phase_start))
    return found


class _DLLogger:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file, self.start = path.open("ab", buffering=0), time.time()
        self.loss: float | None = None

    def write(self, step: int, values: dict[str, Any]) -> None:
        self.loss = values.get("loss", self.loss)
        self._append([0, step], values | ({"average_loss": self.loss} if "loss" in values else {}))

    def finish(self, step: int) -> None:
        self._append([], {"final_loss": self.loss, "e2e_train_time": time.time() - self.start})
        self.file.close()

    def _append(self, step: list[int], data: dict[str, Any]) -> None:
        now = time.time()
        times = {"timestamp": now, "datetime": datetime.now(), "elapsedtime": now - self.start}
        record = {k: str(v) for k, v in times.items()} | {"type": "LOG", "step": step, "data": data}
        with writing(self.file.name):
            self.file.write(f"DLLL {json.dumps(record)}\n".encode())


class _MLPerf:
    def __init__(self, logger: Any, options: TrainOptions, phase_start: int) -> None:
        self.logger, self.options, self.phase_start = logger, options, phase_start
        self.reached = False
        schedule = Schedule.from_options(options)
        logger.start(key="init_start")
        for key, value in {
            "submission_benchmark": "bert",
            "seed": options.seed,
            "global_batch_size": options.train_batch_size,
            "gradient_accumulation_steps": options.gradient_accumulation_steps,
            "opt_base_learning_rate": schedule.peak,
            "opt_learning_rate_training_steps": schedule.steps,
            "opt_learning_rate_warmup_steps": round(schedule.warmup * schedule.steps, 6),
            "start_warmup_step": options.start_warmup_step,
            "opt_lamb_learning_rate_decay_poly_power": schedule.power,
            "opt_lamb_beta_1": options.beta1,
            "opt_lamb_beta_2": options.beta2,
            "opt_lamb_weight_decay_rate": options.weight_decay_rate,
        }.items():
            logger.event(key=key, value=value)
        logger.end(key="init_stop")
        logger.start(key="run_start")

    def write(self, step: int, values: dict[str, Any]) -> None:
        if (accuracy := values.get("eval_mlm_accuracy")) is not None:
            about = {"epoch_num": self._samples(step)}
            self.logger.event(key="eval_accuracy", value=accuracy, metadata=about)
            self.reached |= self.options.reaches_target(values)

    def finish(self, step: int) -> None:
        self.logger.event(key="train_samples", value=self._samples(step))
        status = "success" if self.reached else "aborted"
        self.logger.end(key="run_stop", metadata={"status": status})

    def _samples(self, step: int) -> int:
        return (step - self.phase_start) * self.options.train_batch_size
