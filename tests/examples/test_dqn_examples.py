import pytest
from toys import read_table

GYM = "../gym/train_dqn.py"
SHORT = "--replay-start-size 50 --eval-interval 100"


@pytest.mark.parametrize(
    ("script", "flags", "demo"),
    [
        (GYM, "--prioritized-replay --noisy-net-sigma 0.5", "--eval-n-runs 1"),
        (
            GYM,
            "--env Blackjack-v1 --actor-learner --num-envs 2 --dueling --c51 -1 1 --num-steps 2",
            "--eval-n-runs 1",
        ),
        (
            "train_dqn.py",
            "--env Pong --double --dueling --c51 --prioritized-replay --update-interval 50",
            "--eval-n-steps 10",
        ),
    ],
)
def test_train_resume_and_demo(run, plays_trained_weights, tmp_path, script, flags, demo):
    assert run(f"{flags} {SHORT} {demo} --steps 100", script)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    assert run(f"--resume {folder} --steps 200", script)[0] == 0
    rows = read_table(folder / "scores.txt")
    assert [row["steps"] for row in rows] == [100, 200]
    assert rows[-1]["rlen"] > 190
    plays_trained_weights(folder / "100_finish", folder / "200_finish", demo, script)


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (GYM, "--gpu 99", "gpu is 99, but"),
        (GYM, "--num-envs 2", "add --actor-learner"),
        (GYM, "--dueling", "Pendulum-v1 has Box actions"),
        (GYM, "--end-epsilon 0.1 --steps 9", "--end-epsilon has no effect with Box actions"),
        (GYM, "--env CartPole-v1 --explorer boltzmann --start-epsilon 1 --steps 9", "no effect"),
        (GYM, "--env CartPole-v1 --temperature 1 --steps 9", "no effect with --explorer epsilon"),
        (GYM, "--env CartPole-v1 --c51 1 0", "make v_max the higher"),
        (GYM, "--replay-capacity 10", "learning would never start"),
        (GYM, "--resume nowhere", "nowhere is not a folder"),
        ("train_dqn.py", "--gpu 99", "gpu is 99, but"),
        ("train_dqn.py", "--synchronous", "unrecognized arguments"),
    ],
)
def test_bad_input_makes_no_folder(run, tmp_path, script, flags, message):
    code, output = run(flags, script)
    assert code
    assert message in output
    assert not list(tmp_path.iterdir())


def test_a_save_is_not_continued_as_something_else(run, tmp_path):
    assert run("--env CartPole-v1 --c51 0 1 --steps 10", GYM)[0] == 0
    (folder,) = tmp_path.glob("results/*")
    assert "leave --c51 out" in run(f"--resume {folder} --c51 -5 5", GYM)[1]
    assert "leave --env out" in run(f"--resume {folder} --env CartPole-v0", GYM)[1]
    assert "in examples/gym" in run(f"--demo --load {folder}", "train_dqn.py")[1]
