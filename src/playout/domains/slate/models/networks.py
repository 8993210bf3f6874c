"""The networks that a re-ranker is made of, from the few settings that decide their shape."""

from dataclasses import dataclass
from typing import NamedTuple

from playout.domains.slate.config import EvaluatorKind, GeneratorKind
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.clicks import ClickModel, Frozen
from playout.domains.slate.models.encoder import CODE, Encoder
from playout.domains.slate.models.generator import Credited, Generator


@dataclass(frozen=True)
class Shape:
    learner: str
    generator: GeneratorKind
    width: int
    evaluator: EvaluatorKind | None = None
    """None for the online loop, whose policy reads the features itself."""
    evaluators: int = 1


class Networks(NamedTuple):
    policy: Generator | Credited
    evaluator: Frozen | None


def make_networks(schema: Schema, shape: Shape) -> Networks:
    plans = shape.learner not in ("supervised", "mbcal")
    values = plans and shape.learner not in ("rloo", "grpo")
    if shape.evaluator is not None:
        evaluator = Frozen(ClickModel(schema, shape.evaluator, shape.width, shape.evaluators))
        policy = Generator(
            schema, shape.generator, shape.width, evaluator, evaluator.width, plans=plans, values=values
        )
        return Networks(policy, evaluator)
    own = self_taught(schema, shape, plans=plans, values=values)
    return Networks(
        Credited(own, self_taught(schema, shape, plans=True)) if shape.learner == "mbcal" else own, None
    )


def self_taught(schema: Schema, shape: Shape, *, plans: bool, values: bool = False) -> Generator:
    """A generator with an encoder of its own."""
    encoder = Encoder(schema, shape.width)
    return Generator(schema, shape.generator, shape.width, encoder, CODE, plans=plans, values=values)
