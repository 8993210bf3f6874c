"""A trained policy as the launcher runs it: NumPy only, in one safetensors file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from playout.domains.inline.compiler.clang import COST, DEFAULT, THRESHOLD, Answer, Question, columns
from playout.domains.inline.compiler.flags import parse
from playout.errors import InputError
from playout.io.files import check_format
from playout.io.version import FORMATS

Floats = NDArray[np.float64]
SHIPPED = Path(__file__).with_name("shipped.safetensors")
SHIPPED_FOR_FIRMWARE = Path(__file__).with_name("firmware.safetensors")
EXPORT = Path("policy", "inliner.safetensors")
"""Where a run keeps its network."""
_LIMIT = 2**31 - 1


def encode(values: NDArray[np.int64], quantiles: NDArray[np.int32]) -> Floats:
    """[N, F] → [N, 2F + 1]: q and q² for each feature, then a zero where MLGO blanks the default decision.

    q is the fraction of the feature's `quantiles` [F, Q] that are at or below the value.
    """
    return _Ranks(quantiles).encode(values)


def close_call_prior(values: NDArray[np.int64], features: Sequence[str]) -> Floats:
    """[N]: logits that agree with clang, and are small only where the cost is near its threshold at -Oz."""
    default, cost = (values[:, features.index(name)] for name in (DEFAULT, COST))
    return (2 * default - 1) * (0.1 + np.arcsinh(np.abs(cost - THRESHOLD) / 40))


class _Ranks:
    """Every feature's quantiles in one sorted array, each in a range of its own, for a single search."""

    def __init__(self, quantiles: NDArray[np.int32]) -> None:
        features, self.count = quantiles.shape
        self.shifts = np.arange(features) * 4 * _LIMIT
        self.starts = np.arange(features) * self.count
        self.sorted = (quantiles + self.shifts[:, None]).ravel()

    def encode(self, values: NDArray[np.int64]) -> Floats:
        shifted = np.minimum(np.maximum(values, -_LIMIT), _LIMIT) + self.shifts
        q = (self.sorted.searchsorted(shifted, "right") - self.starts) / self.count
        inputs = np.zeros((len(q), 2 * q.shape[1] + 1))
        inputs[:, :-1:2], inputs[:, 1::2] = q, q * q
        return inputs


@dataclass(frozen=True)
class Network:
    """A ReLU network from quantile ranks to the logits of keeping a call and of inlining it. An `Advisor`."""

    features: tuple[str, ...]
    quantiles: NDArray[np.int32]
    layers: tuple[tuple[NDArray[np.float32], NDArray[np.float32]], ...]
    """Each has a weight [in, out] and a bias [out]."""
    prior: bool

    @property
    def with_default(self) -> bool:
        return DEFAULT in self.features

    def logits(self, names: Sequence[str], questions: NDArray[np.int64]) -> Floats:
        """[N]: the log-odds of inlining."""
        return self._logits(questions[:, columns(names, self.features)])

    def __call__(self, names: Sequence[str]) -> Answer:
        pick = itemgetter(*columns(names, self.features))
        known: dict[Question, bool] = {}

        def answer(question: Question) -> bool:
            if (values := pick(question)) not in known:
                known[values] = bool(self._logits(np.array([values]))[0] > 0)
            return known[values]

        return answer

    def _logits(self, values: NDArray[np.int64]) -> Floats:
        ranks, layers = self._prepared
        x = ranks.encode(values)
        for weight, bias in layers[:-1]:
            x = np.maximum(x @ weight + bias, 0)
        x = x @ layers[-1][0] + layers[-1][1]
        return x[:, 1] - x[:, 0] + (close_call_prior(values, self.features) if self.prior else 0)

    @cached_property
    def _prepared(self) -> tuple[_Ranks, list[tuple[Floats, Floats]]]:
        """In double precision, so that rounding does not make one machine's build differ from another's."""
        return _Ranks(self.quantiles), [(w.astype(np.float64), b.astype(np.float64)) for w, b in self.layers]

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.features, self.quantiles, self.layers, self.prior)

    def to_bytes(self) -> bytes:
        tensors: dict[str, NDArray[Any]] = {"quantiles": self.quantiles}
        for number, (weight, bias) in enumerate(self.layers):
            tensors |= {f"{number}.weight": np.ascontiguousarray(weight), f"{number}.bias": bias}
        header = {
            "format": FORMATS["inliner"],
            "kind": "inliner",
            "features": self.features,
            "prior": self.prior,
        }
        return save(tensors, metadata={"playout": json.dumps(header)})

    @classmethod
    def load(cls, path: Path | None = None, flags: Sequence[str] = ()) -> Self:
        """From a run or a file. By default, the policy that comes with Playout for code with these flags."""
        path = path or (SHIPPED_FOR_FIRMWARE if parse(flags).is_firmware else SHIPPED)
        if path.is_dir() and not (path / EXPORT).exists():
            raise InputError(f"{path} has no {EXPORT}; expected a finished run of: playout inline train")
        if not (path := path / EXPORT if path.is_dir() else path).is_file():
            raise InputError(f"{path}: no such file or folder")
        try:
            with safe_open(path, framework="np") as file:
                header = json.loads(file.metadata()["playout"])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if header["kind"] != "inliner":
                raise ValueError(f"it holds a {header['kind']}")
            check_format("inliner", header["format"], path)
            numbers = takewhile(lambda number: f"{number}.weight" in tensors, count())
            layers = tuple((tensors[f"{number}.weight"], tensors[f"{number}.bias"]) for number in numbers)
            network = cls(tuple(header["features"]), tensors["quantiles"], layers, header["prior"])
            if not np.isfinite(network._logits(np.zeros((1, len(network.features)), np.int64))).all():
                raise ValueError("its weights are not finite")
        except InputError:
            raise
        except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is not an inlining policy, or is damaged ({error})") from None
        return network
