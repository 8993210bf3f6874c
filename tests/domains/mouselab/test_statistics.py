import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.integrate import quad
from scipy.stats import beta

from playout.domains import mouselab
from playout.domains.mouselab.fitting.random_effects import random_effects
from playout.domains.mouselab.fitting.ranking import parameter_recovery
from tests.domains.mouselab.helpers import SMALL, saved


def test_random_effects_are_exact_where_each_persons_model_is_certain():
    found = random_effects(np.array([[0, -np.inf]] * 7 + [[-900, 0]] * 2))
    differing, equal = math.factorial(7) * 2 / math.factorial(10), 0.5**9
    risk = equal / (equal + differing)
    assert found.frequency == pytest.approx([8 / 11, 3 / 11])
    assert found.omnibus_risk == pytest.approx(risk)
    assert found.protected[0] == pytest.approx((1 - risk) * beta.sf(0.5, 8, 3) + risk / 2, abs=1e-5)


def test_the_omnibus_risk_rests_on_a_close_lower_bound():
    evidence = np.random.default_rng(0).normal([2, 0], 4, (20, 2))
    likelihoods, found = np.exp(evidence), random_effects(evidence)
    exact = quad(lambda r: np.prod(likelihoods @ [r, 1 - r] / likelihoods.mean(1)), 0, 1)[0]
    assert 0.7 * exact < 1 / found.omnibus_risk - 1 < exact


def test_exceedance_equals_the_share_of_draws():
    found = random_effects(np.where(np.eye(4)[[0] * 6 + [1] * 4 + [2] * 3], 0, -999.0))
    draws = np.random.default_rng(0).dirichlet([7, 5, 4, 1], 200_000).argmax(1)
    assert found.exceedance == pytest.approx(np.bincount(draws) / len(draws), abs=0.004)


def test_one_extreme_person_decides_the_sum_but_not_the_random_effects(cli):
    rows = [(pid, "a", -100.0 if pid else -900.0, -110.0) for pid in range(12)]
    rows += [(pid, "b", -110.0, -100.0 - pid / 10) for pid in range(12)]
    fits = pl.DataFrame(rows, ["pid", "model", "loglik", "heldout_loglik"], orient="row")
    fits = fits.with_columns(decisions=100, parameters=0, bic=-2 * pl.col("loglik"), r2=0.1)
    b, a = mouselab.rank(fits).iter_rows(named=True)
    assert (b["model"], a["best_for"], a["frequency"]) == ("b", 11, pytest.approx(12 / 14, abs=1e-3))
    assert a["pxp"] > 0.95
    assert a["difference_low"] < a["difference"] == pytest.approx(-0.0945)
    fits.write_csv("fits.csv")
    b, a = json.loads(cli("mouselab", "rank", "fits.csv", "--evidence", "heldout", "--json").out)["table"]
    assert b["pxp"] > 0.99
    pl.concat([fits, fits]).write_csv("fits.csv")
    assert "line 26: an earlier row has the same pid" in cli("mouselab", "rank", "fits.csv", status=2).err


def test_one_runaway_weight_decides_r_but_not_rho():
    true = np.arange(20.0)
    columns = {"true_beta_best": true, "beta_best": [1e4, *true[1:]]}
    [row] = parameter_recovery(pl.DataFrame({"model": "best", "true_model": "best"} | columns)).to_dicts()
    assert row["r"] < 0
    assert row["rho"] == pytest.approx(1 - 6 * (19**2 + 19) / (20 * 399))


def test_simulated_people_give_back_their_models_and_weights(cli):
    weights = np.linspace(0.5, 2, 9)
    people = [{"model": name, f"beta_{name}": weights} for name in ("depth", "breadth")]
    fits = pl.concat(map(pl.DataFrame, people), how="diagonal").with_columns(lapse=0.05, theta_stop=-1.5)
    fits.write_csv("fits.csv")
    flags = "recover", "fits.csv", "--env", saved(SMALL), "--repeats", 100, "--lapse", 0.05
    found = json.loads(cli("mouselab", *flags, "--out", "one.csv", "--json").out)
    assert found["recovered"] == 1
    assert [(x["parameter"], x["r"] > 0.8) for x in found["parameters"]] == [
        ("beta_depth", True),
        ("beta_breadth", True),
    ]
    assert "for 18 of 18" in cli("mouselab", *flags, "--out", "two.csv", "--workers", 2).out
    assert Path("one.csv").read_text() == Path("two.csv").read_text()
