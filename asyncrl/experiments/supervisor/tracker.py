"""A run's record in MLflow. A thread sends it, so that a slow or dead server holds nothing up."""

import dataclasses
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from asyncrl.checks import import_extra
from asyncrl.config.toml_file import RUN_FILE, read_config
from asyncrl.credentials import hide, secrets_in
from asyncrl.experiments.job import Job
from asyncrl.experiments.store.run_folder import TRACKED_RUN
from asyncrl.storage.folders import replace_files

_LONGEST_VALUE = 500
_SECONDS_TO_SEND = {"FINISHED": 120, "FAILED": 30, "KILLED": 5}


def import_mlflow() -> Any:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return import_extra("mlflow", "mlflow")


class Tracker:
    """Does nothing until it is opened, or after it has failed."""

    def __init__(self, folder: Path, logger: logging.Logger) -> None:
        self._folder, self._logger = folder, logger
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="asyncrl-tracker", daemon=True)

    def open(self, job: Job) -> None:
        manifest = job.agent.make_manifest()
        recipe = {"class": manifest["agent"], **manifest["recipe"], **manifest["settings"]}
        self._mlflow, self._settings = import_mlflow(), dataclasses.asdict(job.settings)
        self._settings |= {f"agent.{name}": x for name, x in recipe.items()}
        self._thread.start()

    def write(self, step: int, **groups: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            now, metric = int(1000 * time.time()), self._mlflow.entities.Metric
            metrics = [
                metric(f"{group}/{_as_key(name)}", float(value), now, step)
                for group, values in groups.items()
                for name, value in values.items()
            ]
            self._tasks.put(lambda: self._client.log_batch(self._id, metrics))

    def close(self, save: Path | None, status: str, is_stopped: Callable[[], Any]) -> None:
        """Send the last save, and wait for what is left until `is_stopped`."""
        if not self._thread.is_alive():
            return
        self._tasks.put(lambda: self._finish(save, status))
        self._tasks.put(None)
        deadline = time.monotonic() + _SECONDS_TO_SEND[status]
        while self._thread.is_alive() and time.monotonic() < deadline and not is_stopped():
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._logger.warning("MLflow has not answered, so its record of the run is not whole.")

    def _send(self) -> None:
        try:
            self._connect()
            self._log_settings()
            for task in iter(self._tasks.get, None):
                task()
        except Exception as error:  # Each kind of store fails in ways of its own.
            known = secrets_in({k: x for k, x in os.environ.items() if k.startswith("MLFLOW_")})
            cause = hide(" ".join(str(error).split()), known)
            self._logger.warning("MLflow tracking has stopped, and the run goes on: %s", cause)

    def _connect(self) -> None:
        # The runs of a study would all create the store and the experiment at once.
        with filelock.FileLock(platformdirs.user_data_path("asyncrl") / "mlflow.lock"):
            client = self._client = self._mlflow.MlflowClient()
            if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
                name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "asyncrl"
                found = client.get_experiment_by_name(name)
                experiment = found.experiment_id if found else client.create_experiment(name)
        if (path := self._folder / TRACKED_RUN).exists():
            self._id = path.read_text("utf-8").strip()
            try:
                client.update_run(self._id, status="RUNNING")
                return
            except self._mlflow.MlflowException as error:
                if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                    raise
                self._logger.warning("This MLflow store lacks the run, which is tracked anew.")
        name = hide("/".join(self._folder.parts[1:][-3:]))
        self._id = client.create_run(experiment, run_name=name).info.run_id
        replace_files(self._folder, {TRACKED_RUN: f"{self._id}\n".encode()})

    def _log_settings(self) -> None:
        """A parameter cannot change, so a setting that a resume changes becomes a tag."""
        settings, entities = self._settings, self._mlflow.entities
        if (self._folder / RUN_FILE).exists():
            config = read_config(self._folder / RUN_FILE)
            settings |= {k: config[k] for k in ("algorithm", "env", "seed") if k in config}
            settings |= {f"env.{k}": x for k, x in config.get("env_args", {}).items()}
        texts = {_as_key(k): str(x)[:_LONGEST_VALUE] for k, x in hide(settings).items()}
        known = self._client.get_run(self._id).data.params
        params = [entities.Param(k, x) for k, x in texts.items() if k not in known]
        tags = [
            entities.RunTag(f"resumed.{k}", x) for k, x in texts.items() if known.get(k, x) != x
        ]
        self._client.log_batch(self._id, params=params, tags=tags)

    def _finish(self, save: Path | None, status: str) -> None:
        for path in [*save.iterdir(), *self._folder.glob(RUN_FILE)] if save else ():
            self._client.log_artifact(self._id, str(path), "policy")
        self._client.set_terminated(self._id, status)


def _as_key(name: str) -> str:
    """MLflow refuses most punctuation."""
    return "".join(x if x.isalnum() or x in "_-. " else "_" for x in name[:200])
