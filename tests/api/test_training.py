import json
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import playout
from playout import InputError
from playout.domains.custom import TaskConfig
from playout.domains.gym import GymConfig
from playout.domains.maze import MazeConfig
from playout.errors import NonFiniteError
from playout.io.files import exclusive
from playout.io.folder import RunFolder
from tests.kinds import learned
from tests.toys import named

SMALL = {"steps": 12, "batch_size": 8, "eval_every": 3, "checkpoint_every": 4}


def config(name="faulty", **more):
    return TaskConfig(task=named(name), **(SMALL | more))


def manifest(run):
    return json.loads(Path(run, "run.json").read_text())


def metrics(run):
    return [json.loads(line) | {"seconds": 0} for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def assert_same(run, other):
    """The selected policy, the last weights and optimiser state, every metric, and the result."""
    weights = "policy/weights.safetensors"
    assert Path(run, weights).read_bytes() == Path(other, weights).read_bytes()
    torch.testing.assert_close(learned(run), learned(other), rtol=0, atol=0)
    assert metrics(run) == metrics(other)
    assert manifest(run) == manifest(other)


def test_a_run_folder_holds_what_the_manual_says():
    run = playout.train(config(), "run")
    assert {path.name for path in run.path.glob("[!.]*")} == {
        *("config.toml", "run.json", "metrics.jsonl", "tensorboard", "checkpoints", "policy"),
        *("findings.json", "report.html"),
    }
    assert sorted(p.name for p in Path("run/checkpoints").iterdir()) == [
        f"step-{n:08d}.safetensors" for n in (8, 12)
    ]
    assert (manifest("run")["format"], manifest("run")["status"]) == (1, "finished")
    assert manifest("run")["result"]["mean_return"] == run.evaluate().mean_return
    assert [row["step"] for row in metrics("run") if "dev/return" in row] == [0, 3, 6, 9, 12]
    curve = EventAccumulator("run/tensorboard").Reload().Scalars("train/return")
    assert [point.value for point in curve] == pytest.approx(
        [row["train/return"] for row in metrics("run")[1:]]
    )


def test_the_policy_kept_is_the_best_on_dev_not_the_last(monkeypatch):
    playout.train(config(steps=6), "short")
    monkeypatch.setenv("FAULT", "100 10")  # the 10th call judges update 6
    playout.train(config(), "run")
    assert (manifest("run")["selected"]["step"], manifest("run")["step"]) == (6, 12)
    at_six = learned("short")[1]["optimizer"]["weights"]
    kept = playout.load("run", trust_code=True, device="cpu").policy.state_dict()
    torch.testing.assert_close(dict(kept), at_six, rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        config("slippery", kl_coef=0.1, kl_target=0.01),
        config("slippery", learner="rloo", kl_coef=0.1, kl_target=0.01),
        config("slippery", learner="grpo", epochs=2),
        config("twos", learner="mml", samples_per_problem=1),
        GymConfig(env_id="FrozenLake-v1", **SMALL),
        MazeConfig(**SMALL),
    ],
    ids=["ppo", "rloo", "grpo", "mml", "gym", "maze"],
)
def test_a_moved_run_falls_back_from_a_damaged_checkpoint_and_ends_the_same(settings, caplog):
    playout.train(settings, "whole")
    shutil.copytree("whole", "moved")
    Path("moved/checkpoints/step-00000012.safetensors").write_bytes(b"torn")
    with Path("moved/metrics.jsonl").open("a") as log:
        log.write('{"step": 1')
    playout.resume("moved", steps=12, trust_code=True)
    assert "step-00000012.safetensors is damaged" in caplog.text
    assert_same("moved", "whole")
    points = EventAccumulator("moved/tensorboard").Reload().Scalars("dev/return")
    assert [point.step for point in points] == [0, 3, 6, 9, 12]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_an_interrupt_finishes_the_update_and_saves_it(monkeypatch, cli, name):
    playout.train(config(), "whole")
    monkeypatch.setenv("FAULT", f"{name} 8")  # during update 5
    shutil.copy("whole/config.toml", "settings.toml")
    printed = cli("task", "train", named("faulty"), "--config", "settings.toml", "--out", "run", status=130)
    assert "playout resume run --trust-code" in printed.err
    assert (manifest("run")["status"], manifest("run")["step"]) == ("interrupted", 5)
    monkeypatch.delenv("FAULT")
    assert playout.load("run", trust_code=True).evaluate().episodes == 3
    cli("resume", "run", "--trust-code")
    assert_same("run", "whole")


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("nan", NonFiniteError, "update 6: the reward is nan in episode 0.* checkpoint of update 4 is kept"),
        ("3e38", NonFiniteError, "update 6: the loss is not finite: loss/policy is (nan|inf)"),
        ("raise", RuntimeError, "the judge is away"),
    ],
)
def test_a_fault_stops_the_run_with_its_cause_and_loses_nothing(monkeypatch, fault, error, message):
    playout.train(config(learner="rloo"), "whole")
    monkeypatch.setenv("FAULT", f"{fault} 9")
    with pytest.raises(error, match=message):
        playout.train(config(learner="rloo"), "run")
    assert (manifest("run")["status"], manifest("run")["step"]) == ("failed", 4)
    assert manifest("run")["error"]
    monkeypatch.delenv("FAULT")
    playout.resume("run", trust_code=True)
    assert_same("run", "whole")


def test_training_leaves_global_state_alone():
    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return generators, torch.get_num_threads(), signal.getsignal(signal.SIGINT)

    before = state()
    playout.train(config(steps=1), "run")
    assert state() == before


def test_nothing_is_overwritten():
    Path("empty").mkdir()
    playout.train(config(steps=1), "empty")
    with pytest.raises(InputError, match="already holds a run"):
        playout.train(config(), "empty")
    with pytest.raises(InputError, match="not an empty folder"):
        playout.train(config(), "empty/policy")
    with exclusive(Path("empty")), pytest.raises(InputError, match="another process is writing"):
        playout.resume("empty", trust_code=True)
    assert [str(playout.train(config(steps=1)).path) for _ in range(2)] == ["runs/custom-1", "runs/custom-2"]


def test_a_finished_run_stays_as_it_is_unless_given_more_steps():
    playout.train(config(), "whole")
    playout.train(config(steps=6), "run")
    playout.resume("run", trust_code=True)
    assert manifest("run")["step"] == 6
    with pytest.raises(InputError, match="at least the run's 6"):
        playout.resume("run", steps=5, trust_code=True)
    playout.resume("run", steps=12, trust_code=True)
    assert_same("run", "whole")


def test_a_run_does_not_go_on_with_other_problems_or_without_checkpoints():
    playout.train(MazeConfig(steps=1), "run")
    lines = Path("run/data/train.jsonl").read_text().splitlines(keepends=True)
    Path("run/data/train.jsonl").write_text("".join(lines[1:]))
    with pytest.raises(InputError, match="training problems are not those"):
        playout.resume("run", steps=2)
    Path("run/data/train.jsonl").write_text("".join(lines))
    shutil.rmtree("run/checkpoints")
    before = manifest("run"), Path("run/config.toml").read_text()
    with pytest.raises(InputError, match="checkpoints have been removed"):
        playout.resume("run", steps=2)
    assert (manifest("run"), Path("run/config.toml").read_text()) == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("learner", ["ppo", "rloo", "mml"])
def test_a_policy_trained_on_a_gpu_plays_on_the_cpu(learner):
    run = playout.train(config("twos", learner=learner, device="cuda", steps=60), "run")
    assert next(run.policy.parameters()).is_cuda
    assert playout.load("run", trust_code=True, device="cpu").evaluate().mean_return == 1


def test_a_run_that_diverged_goes_on_with_an_edited_config():
    playout.train(config(), "whole")
    with pytest.raises(NonFiniteError, match="checkpoint of update 0 is kept"):
        playout.train(config(learning_rate=1e30), "run")
    settings = Path("run/config.toml")
    settings.write_text(settings.read_text().replace("learning_rate = 1e+30", ""))
    playout.resume("run", trust_code=True)
    assert_same("run", "whole")


def test_a_setting_deleted_from_a_runs_config_returns_to_the_domains_default():
    playout.train(MazeConfig(steps=1, batch_size=4), "run")
    settings, mazes = Path("run/config.toml"), Path("run/data/test.jsonl")
    settings.write_text(settings.read_text().replace("steps = 1\n", "").replace("learning_rate = 0.1\n", ""))
    mazes.write_text(mazes.read_text().partition("\n")[0])
    RunFolder(Path("run")).update(status="interrupted")
    playout.resume("run")
    assert (manifest("run")["step"], metrics("run")[-1]["train/learning_rate"]) == (150, 0.1)
    assert manifest("run")["result"]["episodes"] == 1, "the stored mazes were generated again"


@pytest.mark.parametrize(("task", "repeated"), [("climb", False), ("slippery", True)])
def test_validation_repeats_its_problems_only_if_episodes_are_random(task, repeated):
    episodes = playout.train(config(task, steps=1), "run")._recipe.stages[-1].validate().episodes
    assert (episodes > 4, episodes % 4) == (repeated, 0)
