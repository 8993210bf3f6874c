from pathlib import Path

import polars as pl
import pytest

import playout
from examples.slate import click_log
from playout.domains.slate import SlateConfig
from playout.domains.slate.data.dataset import make_dataset


@pytest.fixture(scope="session")
def shop():
    """A log of 120 lists, some of which showed only 3 or 2 items."""
    cut = pl.col("position") > 4 - pl.col("list_id") % 3
    return click_log(120).with_columns(pl.when(~cut).then(pl.col("position", "click", "propensity")))


@pytest.fixture
def read():
    """The data set for a frame, for the text of a file, or for a file that exists."""

    def read(content=None, name="log.csv", **settings):
        if isinstance(content, pl.DataFrame):
            content.write_csv(name)
        elif content is not None:
            Path(name).write_text(content)
        return make_dataset(SlateConfig(log=Path(name), **settings))

    return read


@pytest.fixture
def dataset(read, shop):
    return read(shop)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run on 4,000 of the shop's lists."""
    folder = tmp_path_factory.mktemp("trained")
    click_log(4000).write_parquet(folder / "log.parquet")
    return playout.train(
        SlateConfig(log=folder / "log.parquet", fit_steps=150, test_share=0.4), folder / "run"
    )
