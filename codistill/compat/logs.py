"""The logs that older trainers' tools read: MLPerf's lines, and DLLogger's file."""

import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from codistill.errors import logger
from codistill.metrics.jsonl import finite
from codistill.metrics.sinks import MetricsSink, Row
from codistill.optim.schedule import Schedule
from codistill.storage.local import writing


def legacy_sinks(
    options: dict[str, Any], schedule: Schedule, phase_start: int
) -> list[MetricsSink]:
    """`options` are the job's, under their stored names."""
    path = options["json_summary"]
    sinks: list[MetricsSink] = [DLLoggerSink(Path(path))] if path else []
    if options["mlperf_log"]:
        try:
            from mlperf_logging import mllog
        except ImportError:
            logger.warning("for MLPerf's log lines, install codistill's 'mlperf' extra")
        else:
            sinks.append(MLPerfSink(mllog.get_mllogger(), options, schedule, phase_start))
    return sinks


class DLLoggerSink(MetricsSink):
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file, self.start = path.open("ab", buffering=0), time.time()
        self.loss: float | None = None

    def write(self, step: int, row: Row) -> None:
        values = finite(row)
        self.loss = values.get("loss", self.loss)
        self._append([0, step], values | ({"average_loss": self.loss} if "loss" in values else {}))

    def close(self, step: int) -> None:
        self._append([], {"final_loss": self.loss, "e2e_train_time": time.time() - self.start})
        self.file.close()

    def _append(self, step: list[int], data: dict[str, Any]) -> None:
        now = time.time()
        times = {"timestamp": now, "datetime": datetime.now(), "elapsedtime": now - self.start}
        record = {k: str(v) for k, v in times.items()} | {"type": "LOG", "step": step, "data": data}
        with writing(self.file.name):
            self.file.write(f"DLLL {json.dumps(record)}\n".encode())


class MLPerfSink(MetricsSink):
    def __init__(
        self, logger: Any, options: dict[str, Any], schedule: Schedule, phase_start: int
    ) -> None:
        self.logger, self.options, self.phase_start = logger, options, phase_start
        self.reached = False
        logger.start(key="init_start")
        for key, value in {
            "submission_benchmark": "bert",
            "seed": options["seed"],
            "global_batch_size": options["train_batch_size"],
            "gradient_accumulation_steps": options["gradient_accumulation_steps"],
            "opt_base_learning_rate": schedule.peak,
            "opt_learning_rate_training_steps": schedule.steps,
            "opt_learning_rate_warmup_steps": round(schedule.warmup * schedule.steps, 6),
            "start_warmup_step": options["start_warmup_step"],
            "opt_lamb_learning_rate_decay_poly_power": schedule.power,
            "opt_lamb_beta_1": options["beta1"],
            "opt_lamb_beta_2": options["beta2"],
            "opt_lamb_weight_decay_rate": options["weight_decay_rate"],
        }.items():
            logger.event(key=key, value=value)
        logger.end(key="init_stop")
        logger.start(key="run_start")

    def write(self, step: int, row: Row) -> None:
        if (accuracy := row.get("eval_mlm_accuracy")) is not None:
            about = {"epoch_num": self._samples(step)}
            self.logger.event(key="eval_accuracy", value=accuracy, metadata=about)
            self.reached |= 0 < self.options["target_mlm_accuracy"] <= accuracy

    def close(self, step: int) -> None:
        self.logger.event(key="train_samples", value=self._samples(step))
        status = "success" if self.reached else "aborted"
        self.logger.end(key="run_stop", metadata={"status": status})

    def _samples(self, step: int) -> int:
        return (step - self.phase_start) * self.options["train_batch_size"]
