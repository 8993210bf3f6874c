import json
import shutil
import tomllib
from pathlib import Path

import polars as pl
import pytest

import playout
from playout import InputError
from playout.domains.custom import TaskConfig
from tests.toys import named


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return playout.train(TaskConfig(task=named("climb"), steps=10), tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("options", "problems"),
    [
        ({}, [0, 1, 2]),
        ({"nsamples": 5, "batch_size": 4}, [0, 1, 2, 0, 1]),
        ({"samples_per_problem": 2, "batch_size": 2}, [0, 0, 1, 1, 2, 2]),
        ({"samples_per_problem": 3, "nsamples": 10, "batch_size": 2}, [0, 0, 0, 1, 1, 1, 2, 2, 2, 0]),
    ],
)
def test_exactly_the_samples_asked_for_go_round_the_problems(run, options, problems):
    table = run.sample(**options)
    assert table.columns == ["problem", "actions", "logprobs", "rewards", "reward"]
    assert table["problem"].to_list() == problems
    for row in table.iter_rows(named=True):
        assert sum(row["actions"]) + len(row["actions"]) == 4 + row["problem"]
        assert len(row["logprobs"]) == len(row["actions"])
        assert row["reward"] == pytest.approx(sum(row["rewards"]))


def test_the_seed_decides_the_samples_and_the_workers_do_not(run):
    options = {"nsamples": 50, "batch_size": 7, "temperature": 5.0}
    assert run.sample(**options).equals(run.sample(**options, workers=2))
    assert not run.sample(**options).equals(run.sample(**options, seed=1))


def test_evaluation_is_greedy_unless_given_a_temperature(run):
    assert run.evaluate().mean_return == pytest.approx((2 + 2.1 + 3) / 3)
    assert run.sample(greedy=True)["logprobs"].explode().to_list() == [0] * 8
    hot = {"temperature": 9.0, "nsamples": 90}
    assert run.evaluate(**hot).mean_return == pytest.approx(run.sample(**hot)["reward"].mean())
    assert run.evaluate(**hot).mean_return < 2


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl"])
def test_the_command_writes_the_table_that_python_returns(run, cli, name):
    cli("sample", run.path, "--trust-code", "--nsamples", 9, "--batch-size", 2, "--out", name)
    found = pl.read_parquet(name) if name.endswith("parquet") else pl.read_ndjson(name)
    assert found.equals(run.sample(nsamples=9, batch_size=2))
    assert [path.name for path in Path().iterdir()] == [name]


def test_no_code_runs_until_the_user_names_it_or_consents(cli):
    Path("mine.py").write_text("open('imported', 'w').close()\nfrom tests.toys import climb\n")
    cli("task", "train", "mine.py:climb", "--steps", 1, "--out", "run")
    Path("imported").unlink()
    for command in ("eval", "sample", "resume"):
        assert "add --code mine.py:climb or --trust-code" in cli(command, "run", status=2).err
    assert "--trust-code" in cli("task", "train", "--config", "run/config.toml", status=2).err
    cli("eval", "--code", named("climb"), "run")
    assert not Path("imported").exists()
    cli("eval", "run", "--trust-code")
    assert Path("imported").exists()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("run.json", '"format": 1', '"format": 2', "run format 2.*Upgrade"),
        ("run.json", '"custom"', '"os"', "no 'os' runs"),
        ("run.json", "{", "", "damaged"),
        ("config.toml", "format = 1", "format = 2", "config format 2.*Upgrade"),
        ("config.toml", "width = 64", "width = 8", "does not fit the policy"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(run, name, old, new, message):
    shutil.copytree(run.path, "run")
    Path("run", name).write_text(Path("run", name).read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        playout.load("run", trust_code=True)


STORED = Path(__file__).parents[1] / "stored"
RELEASED_KINDS = {
    "a0aaa11": {
        "custom": ("custom", "ppo"),
        "es": ("custom", "es"),
        "gym": ("gym", "double-q"),
        "inline": ("inline", "es"),
        "maze": ("maze", "mapox"),
        "mouselab": ("mouselab", "bayes"),
        "mouselab-network": ("mouselab", "rloo"),
        "passfail": ("custom", "merl"),
        "slate": ("slate", "rloo"),
        "slate-online": ("slate-online", "mbcal"),
        "text": ("text", "rloo"),
        "text-lora-grpo": ("text", "grpo"),
        "text-ppo": ("text", "ppo"),
        "text-reward": ("text-reward", None),
    }
}
"""The domain and the learner of each kind of run that a release could write."""


def stored_with(name):
    return [pytest.param(path.parent, id=path.parent.name) for path in sorted(STORED.glob(f"*/{name}"))]


def settings_of(run):
    return tomllib.loads((run / "config.toml").read_text())


def code_of(run):
    """The Python code that a stored run names, by the name that it has here."""
    settings = settings_of(run)
    if "task" in settings:
        return [named(settings["task"].partition(":")[2])]
    return [settings["reward"]] if ":" in settings.get("reward", "") else []


@pytest.mark.parametrize("release", RELEASED_KINDS)
def test_every_kind_of_run_of_a_release_is_stored(release):
    found = {}
    for run in STORED.glob(f"{release}-*"):
        domain = json.loads((run / "run.json").read_text())["domain"]
        found[run.name.removeprefix(f"{release}-")] = (domain, settings_of(run).get("learner"))
        assert (run / "resumed.json").exists() == domain.startswith("text")
    assert found == RELEASED_KINDS[release]


@pytest.mark.parametrize("stored", stored_with("run.json"))
def test_a_run_stored_by_each_release_gives_its_result_and_goes_on(stored):
    shutil.copytree(stored, "run")
    manifest, code = json.loads((stored / "run.json").read_text()), code_of(stored)
    found = playout.load("run", code=code).evaluate()
    assert (found.mean_return, found.mean_length) == pytest.approx(
        (manifest["result"]["mean_return"], manifest["result"]["mean_length"])
    )
    playout.resume("run", steps=manifest["step"] + 1, code=code)
    assert json.loads(Path("run/run.json").read_text())["step"] == manifest["step"] + 1


def test_a_borl_run_from_before_it_had_two_forms_goes_on_in_the_original_one():
    stored = STORED / "0.1-passfail"
    shutil.copytree(stored, "run")
    assert "merl_form" not in settings_of(stored)
    playout.resume("run", steps=11, code=code_of(stored))
    assert settings_of(Path("run"))["merl_form"] == "original"


@pytest.mark.parametrize("stored", stored_with("resumed.json"))
def test_a_stored_text_run_goes_on_as_it_would_have_under_its_release(stored):
    shutil.copytree(stored, "run")
    updates = json.loads((stored / "resumed.json").read_text())
    playout.resume("run", steps=updates[-1]["step"], code=code_of(stored))
    lines = Path("run/metrics.jsonl").read_text().splitlines()[-len(updates) :]
    for found, expected in zip(map(json.loads, lines), updates, strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_every_public_name_resolves():
    assert all(getattr(playout, name) for name in playout.__all__)
