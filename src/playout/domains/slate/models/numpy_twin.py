"""The evaluator and its generator once more, in NumPy, for serving one request.

At that size a tensor operation costs far more to call than to compute, and a rollout makes a thousand.
Here the evaluators and their directions share each call. The arithmetic is in double precision and
is rounded before a choice, so that candidates that are alike tie, and the first wins.

A attempts each pick T of N candidates, and there are M evaluators.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from torch import Tensor

from playout.domains.slate.data.requests import Pool, Side
from playout.domains.slate.metrics import Floats
from playout.domains.slate.models.clicks import ClickModel
from playout.domains.slate.models.encoder import CODE, USER
from playout.domains.slate.models.generator import Generator
from playout.domains.slate.task import SPREAD_TEMPERATURE, gumbel

Picks = NDArray[np.int64]


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().double().numpy()


def _stack(tensors: Iterable[Tensor]) -> Floats:
    return np.stack([_array(tensor) for tensor in tensors])


def _relu(x: Floats) -> Floats:
    return np.maximum(x, 0)


class _Linear:
    """Several layers side by side: [L or 1, B, I] to [L, B, O]."""

    def __init__(self, layers: Sequence[Any], weight: str = "weight", bias: str = "bias") -> None:
        self.weight = _stack(getattr(layer, weight).T for layer in layers).copy()
        self.bias = _stack(getattr(layer, bias)[None] for layer in layers)

    def __call__(self, x: Floats) -> Floats:
        return x @ self.weight + self.bias


class _Head:
    def __init__(self, heads: Sequence[Any]) -> None:
        self.first, self.last = (_Linear([head[n] for head in heads]) for n in (0, 2))

    def __call__(self, x: Floats) -> Floats:
        return self.last(_relu(self.first(x)))[..., 0]


class _Cell:
    """Several GRU cells side by side."""

    def __init__(self, cells: Sequence[Any], suffix: str = "_l0") -> None:
        self.inputs, self.states = (
            _Linear(cells, f"weight_{part}{suffix}", f"bias_{part}{suffix}") for part in ("ih", "hh")
        )

    def __call__(self, x: Floats, state: Floats) -> Floats:
        new, old, width = self.inputs(x), self.states(state), state.shape[-1]
        gates = expit(new[..., :-width] + old[..., :-width])
        proposed = np.tanh(new[..., -width:] + gates[..., :width] * old[..., -width:])
        return proposed + gates[..., width:] * (state - proposed)


class _SideEncoders:
    def __init__(self, readers: Sequence[Any]) -> None:
        self.numbers = _stack(reader.numbers() for reader in readers)
        self.vectors = _stack(reader.vectors() for reader in readers)
        self.vectors[:, 0] = 0
        self.effects = _stack(reader.effects()[:, 0] for reader in readers)
        self.doubts = _stack(reader.tilt * reader.effects.spread()[:, 0].square() for reader in readers)
        first = readers[0]
        self.vector_of, self.unknown = first.vector_of.numpy(), first.unknown.numpy()
        self.share, self.rises = _array(first.share), None
        if (curves := first.curves) is not None:
            self.rises = _stack(reader.curves.rises()[:, 0] for reader in readers)
            self.slope, self.offset, self.average = map(_array, (curves.slope, curves.offset, curves.average))

    def __call__(self, side: Side) -> tuple[Floats, Floats]:
        """Vectors [M, N, W] and effects [M, N]."""
        numbers, values = side.numbers.double().numpy(), side.categories.numpy()
        values = np.where(values >= 0, values, self.unknown)
        share = self.share * (values > 0)
        vector = numbers @ self.numbers + (self.vectors[:, self.vector_of[values]] * share[..., None]).sum(2)
        effect = ((self.effects[:, values] + self.doubts[:, values] * share) * share).sum(2)
        if self.rises is not None:
            ramps = (numbers[:, None, : self.slope.shape[1]] * self.slope + self.offset).clip(0, 1)
            effect += self.rises @ (ramps - self.average).reshape(len(numbers), -1).T
        return vector, effect


class _Evaluators:
    def __init__(self, model: ClickModel) -> None:
        encoders: list[Any] = [*model.encoders]
        networks: list[Any] = [*model.networks]
        self.items, self.users = (
            _SideEncoders([e.items for e in encoders]),
            _SideEncoders([e.users for e in encoders]),
        )
        self.bias = _stack(encoder.bias[None] for encoder in encoders)
        self.item_code = _Linear([encoder.item_code for encoder in encoders])
        self.user_code = _Linear([encoder.user_code for encoder in encoders])
        self.token, self.head = _Linear([n.token for n in networks]), _Head([n.head for n in networks])
        self.places = _stack(network.places for network in networks)
        self.baseline = _stack(network.baseline[:, 0] for network in networks)
        self.top, self.directions = model.top, 0
        if networks[0].context is not None:
            self.directions = len(networks[0].context.passes)
            self.start = _Linear([network.context.start for network in networks])
            self.cell = _Cell([n.context.passes[d] for d in range(self.directions) for n in networks])

    def encode(self, pool: Pool) -> Floats:
        """[M, N, CODE]"""
        (item, item_effect), (user, user_effect) = self.items(pool.items), self.users(pool.users)
        code = self.item_code(np.concatenate([_relu(item + user + self.bias), item * user, item], -1))
        code[..., 0] += item_effect + user_effect
        return np.concatenate([code, self.user_code(_relu(user))], -1)

    def expected(self, codes: Floats, repeated: Floats) -> Floats:
        """The mean response [A, T], from the picks' `codes` [M, A, T, CODE] and `repeated` [A, T, 3·C]."""
        members, attempts, steps, _ = codes.shape
        place, inputs = np.minimum(np.arange(steps), self.places.shape[1] - 1), codes
        if self.directions:
            inputs = np.concatenate([codes, repeated[None].repeat(members, 0)], -1)
        tokens = self.token(inputs.reshape(members, attempts * steps, -1)).reshape(*codes.shape[:3], -1)
        tokens = _relu(tokens + self.places[:, None, place])
        if self.directions:
            ways = [slice(None), slice(None, None, -1)][: self.directions]
            state = np.concatenate([self.start(codes[:, :, 0, CODE - USER :])] * self.directions)
            states = np.concatenate([tokens[:, :, way] for way in ways])
            for t in range(steps):
                states[:, :, t] = state = self.cell(states[:, :, t], state)
            each = states.reshape(-1, *tokens.shape)
            tokens = np.concatenate([tokens, *(each[d][:, :, way] for d, way in enumerate(ways))], -1)
        logits = self.head(tokens.reshape(members, attempts * steps, -1)).reshape(codes.shape[:3])
        return expit(logits + self.baseline[:, None, place] + codes[..., 0]).mean(0) * self.top


class NumpyReranker:
    """The twin of a rollout of `policy` with `Attempts`, rewarded by `model`, which is no transformer."""

    def __init__(self, policy: Generator, model: ClickModel, comparable: int) -> None:
        self.evaluators, self.comparable = _Evaluators(model), comparable
        self.kind, self.plans = policy.kind, policy.plans
        self.key, self.start, self.rest, self.query = (
            _Linear([layer]) for layer in (policy.key, policy.start, policy.rest, policy.query)
        )
        self.places, self.remaining, self.repeated = map(
            _array, (policy.places, policy.remaining, policy.repeated)
        )
        self.reader, self.head = _Cell([policy.reader]), _Head([policy.head])
        self.trial = None if policy.trial is None else _Cell([policy.trial], suffix="")

    def __call__(self, pool: Pool, length: int, attempts: int) -> tuple[Picks, Floats]:
        """The best list [T] of a pool whose rows are its entries, and the expected response to each pick."""
        codes = self.evaluators.encode(pool)
        kinds = pool.items.categories.numpy()[:, 1 : 1 + self.comparable]
        keys = self.key(np.concatenate(codes, -1))[0]
        picks, repeated = self._generate(keys, kinds, length, attempts)
        expected = self.evaluators.expected(codes[:, picks], repeated)
        best = expected.sum(1).astype(np.float32).argmax()
        return picks[best], expected[best]

    def _generate(self, keys: Floats, kinds: Picks, length: int, attempts: int) -> tuple[Picks, Floats]:
        """The lists [A, T], and how each pick repeats the earlier ones, [A, T, 3·C]."""
        each, active, count = np.arange(attempts), _relu(keys), len(keys)
        state = np.zeros((1, attempts, keys.shape[1])) + (self.start(active.mean(0)) if self.plans else 0)
        free = np.ones((attempts, count), bool)
        last = before = earlier = np.zeros((attempts, *kinds.shape))
        picks = np.empty((attempts, length), np.int64)
        repeats = np.empty((attempts, length, 3 * self.comparable))
        for t in range(length):
            context = self.places[min(t, len(self.places) - 1)]
            if self.plans:
                context = context + self.remaining[min(length - 1 - t, len(self.places) - 1)]
                context = context if self.kind == "mlp" else context + self.rest(free @ active / (count - t))
            repeated = np.concatenate([last, before, earlier / (earlier + 1)], -1)
            picks[:, t] = pick = _choose(self._scores(keys, state, context, repeated), free, t)
            repeats[:, t], free[each, pick] = repeated[each, pick], False
            last, before = kinds[pick, None] == kinds, last
            earlier = earlier + last
            if self.kind != "mlp" and t + 1 < length:
                state = self.reader(keys[pick], state)
        return picks, repeats

    def _scores(self, keys: Floats, state: Floats, context: Floats, repeated: Floats) -> Floats:
        """[A, N]"""
        width, asked = keys.shape[1], self.query(state)[0]
        tokens = keys if self.kind == "mlp" else repeated @ self.repeated + keys
        if self.trial is not None:
            return self.head(self.trial(tokens + context.reshape(-1, 1, width), state[0, :, None]))
        scores = self.head(_relu(tokens + (context + asked[:, :width]).reshape(-1, 1, width)))
        return scores + asked[:, width:] @ keys.T / width if self.kind == "pointer" else scores


def _choose(scores: Floats, free: NDArray[np.bool_], t: int) -> Picks:
    scores = scores.astype(np.float32).astype(np.float64) * free
    centred = (scores - scores.sum(1, keepdims=True) / (free.shape[1] - t)) * free
    norm = np.maximum(np.sqrt(np.square(centred).sum(1, keepdims=True)), 1e-12)
    noisy = centred / (norm * SPREAD_TEMPERATURE) + gumbel(t, free.shape[1], len(free))
    return np.where(free, noisy, -np.inf).argmax(1)
