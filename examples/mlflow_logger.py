"""A `Logger` that sends each run's metrics and events to MLflow. List it among the callbacks."""

from mlflow import MlflowClient
from mlflow.entities import Metric

from rl_metrics_plugin import Logger


class MLflow(Logger):
    def __init__(self, tracking_uri, experiment_id="0"):
        self.tracking_uri = tracking_uri  # Tune pickles its callbacks, so no client is kept.
        self.experiment_id = experiment_id
        self.run_ids = {}

    def on_start(self, run):
        if run.folder not in self.run_ids:  # After a restore, the same run goes on.
            created = self._client().create_run(self.experiment_id, run_name=run.name)
            self.run_ids[run.folder] = created.info.run_id

    def on_result(self, run, record):
        step = record.result["rl"]["step"]
        time_ms = int(1000 * record.result["timestamp"])
        metrics = [Metric(name, value, time_ms, step) for name, value in record.metrics().items()]
        self._client().log_batch(self.run_ids[run.folder], metrics)

    def on_event(self, run, event):
        self._client().set_tag(self.run_ids[run.folder], f"{event.kind}/{event.name}", event.text)

    def on_end(self, run, failed):
        self._client().set_terminated(self.run_ids[run.folder], "FAILED" if failed else "FINISHED")

    def _client(self):
        return MlflowClient(self.tracking_uri)
