import json
from pathlib import Path

import pytest
import torch

import playout
from playout import InputError, get_vector, set_vector
from playout.domains.custom import TaskConfig
from tests.toys import named


@pytest.mark.parametrize(("task", "best"), [("climb", (2 + 2.1 + 3) / 3), ("twos", 1)])
def test_evolution_finds_the_optimum_and_keeps_a_policy_that_it_evaluated(task, best):
    config = TaskConfig(
        task=named(task), learner="es", steps=40, batch_size=5, width=8, sigma=0.5, eval_every=2
    )
    run = playout.train(config, "run")
    assert run.evaluate().mean_return == pytest.approx(best)
    selected = json.loads(Path("run/run.json").read_text())["selected"]
    assert (
        playout.load("run", trust_code=True)._recipe.stages[-1].validate().mean_return
        == selected["dev_return"]
    )


def test_the_policy_learns_the_scale_of_its_inputs():
    run = playout.train(TaskConfig(task=named("climb"), learner="es", steps=2, batch_size=5), "run")
    assert run.policy.moments.count >= 2 * 32 * 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": "es", "width": 800}, "es suits a policy of up to 1,000,000"),
        ({"learner": "es", "entropy": 0.1}, "it means nothing to es"),
        ({"learner": "es", "momentum": 0.5}, "it means nothing to adam"),
        ({"learner": "es", "top_directions": 17}, "at most the 16 directions, found 17"),
        ({"learner": "ppo", "sigma": 0.1}, "sigma is a setting of es"),
        ({"learner": "ppo", "workers": 2}, "run it under torchrun"),
    ],
)
def test_what_makes_no_sense_is_refused_with_the_reason(settings, message):
    with pytest.raises(InputError, match=message):
        playout.train(TaskConfig(task=named("climb"), **settings), "run")
    assert not [*Path().iterdir()]


def test_a_vector_set_on_a_run_is_saved_as_a_new_run():
    run = playout.train(TaskConfig(task=named("climb"), steps=1, width=4), "run")
    before, counting = get_vector(run), torch.arange(len(get_vector(run))) / 100
    set_vector(run, counting)
    saved = run.save("policies/counting")
    assert get_vector(playout.load("policies/counting", trust_code=True).policy).equal(counting)
    assert get_vector(playout.load("run", trust_code=True)).equal(before)
    assert json.loads((saved.path / "run.json").read_text())["result"] == run.evaluate()._as_dict() | {
        "ci95": list(run.evaluate().ci95)
    }
    with pytest.raises(InputError, match="already holds a run"):
        run.save("run")
