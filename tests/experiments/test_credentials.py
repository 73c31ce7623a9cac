"""No password, token or key reaches a run's files, its mirror or its log."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from toys import make_agent, train

from asyncrl import Learner
from asyncrl.__main__ import main
from asyncrl.experiments import prepare_output_dir

SECRET = "hunter2Xy"
URLS = [
    f"sftp://ann:{SECRET}@host/run",
    f"ftp://ann:a@b/{SECRET}@host:21/run",
    f"s3://:{SECRET}@bucket/run",
    f"simplecache::zip://a::ftp://ann:{SECRET}@host/a.zip",
    f"https://{SECRET}@host/repo.git",
    f"https://host/run?sv=1&sig={SECRET}&se=2",
    f"https://host/run?X-Amz-Security-Token={SECRET}",
    f"https://host/run?key={SECRET}",
]
NAMES = ["password", "db-passwd", "api_key", "apiKey", "wandb_key", "hf-token", "CLIENT_SECRET"]


def leaks(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("url", URLS)
def test_a_url_is_recorded_without_its_credential(tmp_path, url):
    argv = ["train.py", "--mirror", url, f"--source={url}"]
    folder = prepare_output_dir({"mirror": url, "more": [url]}, tmp_path, argv=argv)
    assert not leaks(folder)
    assert url.rpartition(SECRET)[2] in Path(folder, "args.txt").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_a_setting_named_like_a_credential_is_hidden(tmp_path, name):
    argv = [f"--{name}", SECRET, f"--{name}=a {SECRET}", "--env-arg", f"{name}={SECRET}"]
    argv += [f"--env-arg={name}={SECRET}", json.dumps({name: SECRET})]
    assert not leaks(prepare_output_dir({}, tmp_path, argv=argv))
    args = {name: SECRET, "options": {name: SECRET}, "pairs": [f"{name}={SECRET}"]}
    assert not leaks(prepare_output_dir(args, tmp_path, argv=["train.py", SECRET]))


def test_other_settings_are_recorded_as_they_are(tmp_path):
    args = {
        "obs_key": "camera0",
        "key": "red",
        "max_token": 2048,
        "eos_token": "</s>",
        "token_file": "a/b",
        "urls": ["http://host:80/a@b", "sftp://ann@host/run", "simplecache::s3://a/b?x=1"],
    }
    argv = ["train.py", "--no-auth", "--steps", "5", "--env-arg", "key=red", *args["urls"]]
    folder = Path(prepare_output_dir(args, tmp_path, argv=argv))
    assert json.loads((folder / "args.txt").read_text()) == args
    assert shlex.split((folder / "command.txt").read_text()) == argv


def test_the_state_of_a_checkout_is_recorded_without_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("settings.py").write_text("")
    user = ["-c", "user.name=a", "-c", "user.email=a@b"]
    for words in (["init"], ["add", "."], [*user, "commit", "-m", f"Merge {URLS[4]}"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    Path("settings.py").write_text(f"connect('{SECRET}')")
    folder = Path(prepare_output_dir({}, "runs", argv=[]))
    assert "settings.py" in (folder / "git-status.txt").read_text()
    assert not leaks(folder)


def test_saves_uploads_and_the_log_hold_no_credential(tmp_path, caplog):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/command.txt").write_text(f"train.py --mirror {URLS[0]} --token {SECRET}")
    agent = make_agent()
    agent.metadata["flags"] = {"mirror": URLS[0], "token": SECRET}
    with pytest.raises(Exception, match="division"):
        train(
            tmp_path / "run",
            agent=agent,
            mirror=f"file://{tmp_path}/store",
            eval_interval=50,
            global_step_hooks=[lambda env, agent, step: 1 / (step - 150)],
            resume_command=f"train.py --mirror {URLS[0]} --api-key {SECRET} --steps 5",
        )
    agent.save(tmp_path / "run/own")
    assert leaks(tmp_path / "run") == ["command.txt"]
    assert not leaks(tmp_path / "store")
    assert "--steps 5" in caplog.text
    assert SECRET not in caplog.text


@pytest.mark.parametrize("argument", [f"token={SECRET}", f"server={URLS[0]}"])
def test_an_envs_credential_is_never_saved_and_is_given_again(
    tmp_path, monkeypatch, caplog, argument
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    name, value = argument.split("=")
    Path(f"env_with_{name}.py").write_text(
        f"import toys\ndef make({name}, walls):\n"
        f"    assert ({name}, walls) == ({value!r}, '***')\n    return toys.Cue()"
    )
    caplog.set_level("INFO")
    flags = f"--env-arg {argument} --env-arg walls=*** --steps 20 --mode in-process --outdir run"
    main(["train", "a3c", f"env_with_{name}:make", *flags.split()])
    assert not leaks("run")
    for command in (["resume", "run", "--steps", "40"], ["eval", "run"]):
        with pytest.raises(SystemExit, match=f"Give it again: --env-arg {name}="):
            main(command)
        main([*command, "--env-arg", argument])
    Learner.load("run", env_args={name: value}).save("run/policy.safetensors")
    with pytest.raises(ValueError, match="Give it again"):
        Learner.load("run/policy.safetensors").evaluate(1)
    assert not leaks("run")
    assert SECRET not in caplog.text
