"""Model recovery: simulate three planners, then see whether the fits tell them apart.

Run it with `python examples/mouselab.py`. It needs the `mouselab` extra and no data.
"""

import polars as pl

from playout.domains import mouselab

ENV = "low_constant"
PLANNERS = {
    "thrifty": {"policy": "optimal", "cost": 2},
    "curious": {"policy": "optimal", "cost": 0.5},
    "satisficer": {"policy": "best_first", "aspiration": 15},
}

print(f"The best possible return at cost 1 is {mouselab.solve(env=ENV)['value'][0]:.3f}")

trials = pl.concat(
    mouselab.simulate(env=ENV, repeats=40, record=True, **settings).with_columns(pid=pl.lit(name))
    for name, settings in PLANNERS.items()
)
models = ("optimal", "myopic", "best_first")
fits = mouselab.fit(trials, env=ENV, per_person=True, costs=(0.25, 0.5, 1, 2, 3), models=models)

print(
    fits.sort("bic")
    .group_by("pid", maintain_order=True)
    .first()
    .select("pid", "model", "cost", "aspiration", "bic")
)
