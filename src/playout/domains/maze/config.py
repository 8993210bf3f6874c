from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval

from playout.io.settings import Count, Natural
from playout.trainer.config import BufferConfig, ESConfig, LearnConfig, RunConfig
from playout.trainer.defaults import (
    BUFFER_LEARNERS,
    ES_LEARNER,
    POLICY_LEARNERS,
    BufferLearnerName,
    Learners,
    exploration,
)

_TRAINING: dict[str, dict[str, Any]] = {
    "relative": {"steps": 150, "learning_rate": 0.1},
    "position": {"steps": 200, "learning_rate": 0.02},
    "gru": {"steps": 400, "learning_rate": 0.01},
    "original": {"steps": 3000, "learning_rate": 0.01, "batch_size": 60},
}
_REWARDED_GRU = {"batch_size": 60, "entropy": 0.05}
"""For MeRL and BoRL. Both settings keep the GRU from settling early on the shortest paths."""


@dataclass(frozen=True, kw_only=True)
class LayoutConfig:
    """How mazes are generated. The defaults are the original's."""

    size: Annotated[int, Interval(ge=4, le=100)] = 7
    """Cells along each side, inside the border."""
    traps: Natural | None = None
    """Traps in each maze. By default two cells in seven, which is 14 at size 7."""
    order: Literal["reversed", "forward"] = "reversed"
    """Whether an instruction gives the last move first."""
    vocabulary: tuple[Count, Count, Count, Count] = (1, 2, 3, 4)
    """The tokens for up, right, down and left."""
    max_paths: Count = 10
    """How many of a maze's shortest paths the search keeps."""
    train_mazes: Count | None = None
    """How many training mazes. By default 240, or all of a file."""
    dev_mazes: Count | None = None
    """How many validation mazes. By default 60, or all of a file."""
    test_mazes: Count | None = None
    """How many test mazes. By default 1,000, or all of a file."""

    def _instruction(self, path: list[int]) -> list[int]:
        return [self.vocabulary[action] for action in (path if self.order == "forward" else path[::-1])]


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(LayoutConfig):
    """Write train.jsonl, dev.jsonl and test.jsonl: solvable mazes, their paths and their instructions."""

    seed: Natural = 0
    """Decides every random choice."""


@dataclass(frozen=True, kw_only=True)
class MazeConfig(LayoutConfig, ESConfig, BufferConfig, LearnConfig, RunConfig):
    """Teach a policy to follow instructions through mazes it cannot see. Nothing is downloaded.

    This generates mazes unless it is given files, searches for paths that reach their goals,
    and trains on those paths without being told which of them the instruction describes.
    """

    learner: Literal["rloo", "grpo", "es", BufferLearnerName] = "mml"
    batch_size: Count | None = None  # type: ignore[assignment]
    train: Path | None = None
    """Mazes to learn from: a table, or a .pkl file of the paper's code. By default, new ones."""
    dev: Path | None = None
    """Validation mazes, which select the policy to keep. Needed with --train."""
    test: Path | None = None
    """Mazes to report on. By default new ones, or with --train the validation mazes."""
    tokens: Count | None = None
    """Instructions use the tokens from 1 to this. By default, the largest in the vocabulary."""
    network: Literal["relative", "position", "gru", "original"] = "relative"
    """The policy, from the strongest prior to the weakest.

    With gru and original, the usual --entropy also depends on --paths and --merl-form.
    """
    paths: Literal["all", "gold", "none"] = "all"
    """The paths that training is given. gold is the oracle; with none, it has only pass or fail."""
    dev_paths: Literal["all", "gold", "none"] | None = None
    """The same for the validation mazes, which merl learns from. By default all, unless --paths is none."""
    scorer: Path | None = None
    """Keep only each training maze's top paths under this auxiliary reward: a run, or a JSON file."""

    _learners: ClassVar[Learners] = POLICY_LEARNERS | BUFFER_LEARNERS | ES_LEARNER
    _unsuited: ClassVar[dict[str, str]] = {
        "*": "its policy sees nothing after the instruction, so it has no states to give values to"
    }
    _variants: ClassVar[dict[str, tuple[Any, ...]]] = {"network": tuple(_TRAINING), "paths": ("none",)}

    def _defaults(self) -> dict[str, Any]:
        given = self.learner in BUFFER_LEARNERS and self.paths != "none"
        return {
            "batch_size": 240,
            **_TRAINING[self.network],
            **self._regularization(),
            **({} if given else {"explore": exploration(self.learner)}),
            **({"sigma": 1.0} if self.network == "relative" else {}),
            "samples_per_problem": 0 if given and self.learner != "raml" else 16,
            "auxiliary": "counts",
            "directions": 48,
            "shaping": "ranked",
        }

    def _regularization(self) -> dict[str, Any]:
        """The recurrent networks learn the training mazes by heart unless an entropy bonus holds them back.

        The bonus is summed over a maze's paths, and MAPO's weights start at a tenth of MML's.
        """
        rewarded = self.learner in ("merl", "borl")
        authors = rewarded and self.merl_form == "original"
        if self.network == "gru" and rewarded:
            return _REWARDED_GRU | ({"entropy": 0.0} if authors else {})
        if self.network != "original" or self.learner not in BUFFER_LEARNERS:
            return {}
        one_path = self.paths == "gold" or authors
        if authors or self.learner in ("mapo", "mapox"):
            return {"entropy": 0.2 if one_path else 0.02}
        return {"entropy": 0.8 if one_path else 0.08}

    def _tokens(self) -> int:
        return self.tokens or max(self.vocabulary)
