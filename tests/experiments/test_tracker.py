"""--track mlflow, on a local store."""

import http.server
import json
import os
import threading
from pathlib import Path

import pytest
from toys import Cue, read_table, train

from asyncrl import Learner
from asyncrl.experiments.supervisor import tracker

pytest.importorskip("mlflow")
SECRET = "hunter2-hunter2"


def guarded(api_token):
    return Cue()


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(monkeypatch):
    """Refuses each request, once `may_answer` is set, and quotes the password."""
    may_answer = threading.Event()

    class Refuser(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            may_answer.wait(60)
            self.send_response(403)
            self.end_headers()
            self.wfile.write(json.dumps({"message": f"{SECRET} is wrong"}).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refuser) as listener:
        monkeypatch.setenv(
            "MLFLOW_TRACKING_URI", f"http://me:{SECRET}@127.0.0.1:{listener.server_port}"
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=listener.serve_forever, args=[0.01])
        thread.start()
        yield may_answer
        may_answer.set()
        for other in threading.enumerate():
            if other.name == "asyncrl-tracker":
                other.join()
        listener.shutdown()
        thread.join()


def test_settings_curves_and_the_policy_go_to_one_run_without_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    learner = Learner(
        "a3c", f"{__name__}:guarded", env_args={"api_token": SECRET}, gamma=0.5, outdir="a"
    )
    learner.learn(200, track="mlflow", mode="in-process", eval_interval=100)
    Path("a").rename("b")
    Learner.load("b", env_args={"api_token": SECRET}).learn(400)

    client = tracker.import_mlflow().MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("asyncrl").experiment_id])
    assert run.info.status == "FINISHED"
    wanted = {"algorithm": "a3c", "agent.gamma": "0.5", "env.api_token": "***", "steps": "200"}
    assert wanted.items() <= run.data.params.items()
    assert int(run.data.tags["resumed.steps"]) > 200
    for metric, log, column in [
        ("eval/mean", "scores.txt", "mean"),
        ("train/elapsed", "progress.csv", "elapsed"),
    ]:
        history = sorted(
            (x.step, x.value) for x in client.get_metric_history(run.info.run_id, metric)
        )
        assert history == [(next(iter(x.values())), x[column]) for x in read_table(Path("b", log))]
    policy = Path(client.download_artifacts(run.info.run_id, "policy"))
    last = Path(f"b/{run.data.tags['resumed.steps']}_finish")
    assert (policy / "model.pt").read_bytes() == (last / "model.pt").read_bytes()
    assert Learner.load(policy, env_args={"api_token": SECRET}).agent.gamma == 0.5
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and SECRET.encode() in x.read_bytes()]


@pytest.mark.parametrize(("answers", "said"), [(True, "has stopped"), (False, "has not answered")])
def test_a_server_that_refuses_or_hangs_loses_no_run(server, answers, said, monkeypatch, caplog):
    monkeypatch.setitem(tracker._SECONDS_TO_SEND, "FINISHED", 60 if answers else 0.1)
    if answers:
        server.set()
    train("a", track="mlflow", start_method="fork", processes=1)
    assert Path("a/200_finish/model.pt").exists()
    assert caplog.text.count(said) == 1
    assert SECRET not in caplog.text


@pytest.mark.parametrize(("given", "wanted"), [(None, "true"), ("1", "1")])
def test_telemetry_is_off_unless_the_user_has_chosen(monkeypatch, given, wanted):
    monkeypatch.delenv(name := "MLFLOW_DISABLE_TELEMETRY")
    if given:
        monkeypatch.setenv(name, given)
    monkeypatch.setattr(tracker, "import_extra", lambda *_: os.environ[name])
    assert tracker.import_mlflow() == wanted
