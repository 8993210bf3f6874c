"""Mouselab's two-stage models: a whole study's fits, how well they converge, and recovery.

Name the parts to run, or none for all: `study` and `starts`, which need PLAYOUT_DATA, `models`, `parameters`.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
from _timing import print_table

from playout.domains import mouselab
from playout.domains.mouselab.fitting.ranking import model_recovery, parameter_recovery, winners

STOPPING = "theta_stop beta_satisfice beta_gap"
MODELS = {
    "random": "",
    "optimal": "cost temperature",
    "myopic": "cost temperature",
    "best_first": "aspiration temperature",
    "optimal+stop": "cost beta_q beta_q_stop",
    "optimal+stop+expand": "cost beta_q beta_q_stop beta_expand",
    "myopic+stop": "cost beta_q beta_q_stop",
    "best+satisfice+gap": f"beta_best {STOPPING}",
    "depth+satisfice+gap": f"beta_depth {STOPPING}",
    "breadth+satisfice+gap": f"beta_breadth {STOPPING}",
    "best+expand+prob_best+prob_better": (
        "beta_best beta_expand theta_stop beta_prob_best beta_prob_better theta_prob_better"
    ),
    "best+depth+satisfice+prune": "beta_best beta_depth theta_stop beta_satisfice beta_prune theta_prune",
}
"""Each with its parameters, besides the lapse rate."""
GRID = {"costs": (-1, 0, 0.5, 1, 2, 4, 8, 16), "signed_cost": True}
CHOICES = {"cost": (0.5, 1.0, 2.0, 4.0), "aspiration": (12.0, 24.0, 36.0, 48.0)}
RANGES = {
    "lapse": (0.02, 0.2),
    "temperature": (0.1, 1),
    "beta_q": (0.5, 4),
    "beta_q_stop": (0.2, 2),
    "beta_expand": (1, 4),
    "beta_best": (0.05, 0.5),
    "beta_depth": (0.5, 3),
    "beta_breadth": (0.5, 3),
    "theta_stop": (-5, -2),
    "beta_satisfice": (0.02, 0.12),
    "beta_gap": (0.02, 0.12),
    "beta_prob_best": (1, 6),
    "beta_prob_better": (1, 6),
    "theta_prob_better": (0, 48),
    "beta_prune": (0.1, 0.5),
    "theta_prune": (-20, 0),
}
"""Simulated people are uniform on these. They were set before any recovery was run."""
PEOPLE = 30


def fit_people(**settings):
    folder = Path(os.environ["PLAYOUT_DATA"], "mouselab")
    task = {"env": str(folder / "structure/312_2_4_24.json"), "priors": "high_increasing"}
    return mouselab.fit(folder / "mouselab-mdp.csv", per_person=True, workers=2, **task | GRID | settings)


def show(title, table):
    rows = [[f"{x:.3f}" if isinstance(x, float) else str(x) for x in row] for row in table.rows()]
    print_table(title, table.columns, rows)


def study():
    began = time.perf_counter()
    fits = fit_people(models=tuple(MODELS))
    print(
        f"{fits['pid'].n_unique()} people, {len(MODELS)} models, 5 folds: {time.perf_counter() - began:.0f} s"
    )
    show("Models", mouselab.rank(fits))


def starts():
    """How much log-likelihood the default starts leave to 128, for every sixth person. Others tuned them."""
    pids = fit_people(models=["random"], folds=0)["pid"][::6]
    given = {"models": [x for x in MODELS if "+" in x], "where": [f"pid={','.join(map(str, pids))}"]}
    usual, more = (fit_people(**given, folds=0, costs=[1], starts=count) for count in (None, 128))
    lost = usual.select("model", lost=(more["loglik"] - usual["loglik"]).clip(0))
    figures = {"mean": pl.mean("lost"), "most": pl.max("lost"), "over_half": (pl.col("lost") > 0.5).sum()}
    show("Lost to 128 starts", lost.group_by("model", maintain_order=True).agg(**figures))


def simulated_people():
    rng = np.random.default_rng(0)

    def drawn(name):
        return rng.choice(CHOICES[name], PEOPLE) if name in CHOICES else rng.uniform(*RANGES[name], PEOPLE)

    return [
        pl.DataFrame({"model": model} | {name: drawn(name) for name in ["lapse", *names.split()]})
        for model, names in MODELS.items()
    ]


def models():
    population = pl.concat(simulated_people(), how="diagonal")
    found = mouselab.recover(population, env="high_increasing", workers=2, **GRID)
    show(f"{winners(found)['recovered'].mean():.1%} of models recovered", model_recovery(found))
    nested = ["optimal", "optimal+stop", "myopic", "myopic+stop"]
    found = mouselab.recover(population, models=nested, repeats=160, env="high_increasing", workers=2, **GRID)
    show("The nested models among themselves, with 160 trials", model_recovery(found))


def parameters():
    """Each person is fitted by their own model only, with the four true costs as its grid."""
    for trials, shrink in ((40, False), (40, True), (160, True)):
        settings = {"env": "high_increasing", "repeats": trials, "shrink": shrink, "workers": 2}
        found = [parameter_recovery(mouselab.recover(own, **settings)) for own in simulated_people()]
        show(f"{trials} trials" + ", with a weak prior" * shrink, pl.concat(found))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (study, starts, models, parameters)}
    for name in sys.argv[1:] or parts:
        parts[name]()
