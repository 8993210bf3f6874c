"""Models of the response to each item of a list: the evaluator, the judge and the simulator."""

import math
from typing import Literal, Self, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from playout.domains.slate.config import EvaluatorKind
from playout.domains.slate.data.requests import Lists, Pool, lookup
from playout.domains.slate.data.schema import Schema
from playout.domains.slate.models.encoder import (
    CODE,
    REPEATS,
    USER,
    Encoder,
    VariationalTable,
    kinds,
    repeats,
)

Architecture = EvaluatorKind | Literal["lstm", "bilstm"]

_PRIOR = 0.5  # the standard deviation of the prior on the ordinary weights
_EARLY = 0.4  # the share of training in which the networks do not read the appeals
_BLOCK = 20_000  # rows encoded at once


class _Recurrent(nn.Module):
    """Each direction starts from the user."""

    def __init__(self, kind: Architecture, width: int) -> None:
        super().__init__()
        directions, cell = 1 + kind.startswith("bi"), nn.LSTM if kind.endswith("lstm") else nn.GRU
        self.passes = nn.ModuleList(cell(width, width, batch_first=True) for _ in range(directions))
        self.start, self.outputs = nn.Linear(USER, width), width * directions

    def forward(self, tokens: Tensor, valid: Tensor, user: Tensor) -> Tensor:
        forward, *backward = self.passes
        state = self.start(user)[None]
        start = (state, state) if isinstance(forward, nn.LSTM) else state
        states = forward(tokens, start)[0]
        if not backward:
            return states
        places = torch.arange(valid.shape[1], device=valid.device)
        mirror = (valid.sum(1, keepdim=True) - 1 - places).clamp(min=0)[..., None].expand_as(tokens)
        return torch.cat([states, backward[0](tokens.gather(1, mirror), start)[0].gather(1, mirror)], -1)


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, width, dropout=0.1, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.outputs = width

    def forward(self, tokens: Tensor, valid: Tensor, user: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens, src_key_padding_mask=None if valid.all() else ~valid)
        return tokens


class _Network(nn.Module):
    """From the codes of a list to the logits of each response above zero, [B, T, levels − 1]."""

    def __init__(
        self, schema: Schema, kind: Architecture, width: int, codes: int, levels: int, feedback: bool
    ) -> None:
        super().__init__()
        self.context: _Recurrent | _Attention | None = None
        if kind != "pointwise":
            self.context = _Attention(width) if kind == "transformer" else _Recurrent(kind, width)
        self.comparable = schema.comparable if self.context else 0
        self.token = nn.Linear(codes + REPEATS * self.comparable + feedback, width)
        if codes == CODE:
            nn.init.zeros_(self.token.weight[:, 0])
        self.places = nn.Parameter(torch.randn(len(schema.rates), width) * 0.3)
        inputs = width + (self.context.outputs if self.context else 0)
        self.head = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, levels - 1))
        # It starts as the position-only baseline, so that rare clicks cost no time.
        rates = torch.tensor(schema.rates)[:, None] / schema.top / (levels - 1)
        self.baseline = nn.Parameter(rates.logit(1e-3).repeat(1, levels - 1))

    def forward(self, lists: Lists, codes: Tensor, previous: Tensor | None, early: bool) -> Tensor:
        """If `early`, an item's appeal is only added to its own logits."""
        parts = [nn.functional.pad(codes[..., 1:], (1, 0)) if early else codes]
        if previous is not None:
            parts.append(previous[..., None])
        if self.comparable:
            alike = kinds(lists.pool, lists.rows, self.comparable)
            parts.append(repeats(alike, alike).diagonal(dim1=1, dim2=2).mT)
        place = torch.arange(codes.shape[1], device=codes.device).clamp(max=len(self.places) - 1)
        tokens = (self.token(torch.cat(parts, -1)) + self.places[place]).relu()
        if self.context:
            tokens = torch.cat(
                [tokens, self.context(tokens, lists.valid, codes[:, 0, CODE - USER : CODE])], -1
            )
        return self.head(tokens) + self.baseline[place] + codes[..., :1]


class ResponseModel(nn.Module):
    """Given lists and their responses: M members' log-probabilities of `levels`, [M, B, T, L]."""

    levels: Tensor

    def __init__(self, levels: Tensor, top: float) -> None:
        super().__init__()
        self.register_buffer("levels", levels.float(), persistent=False)
        self.top = top

    def means(self, lists: Lists, responses: Tensor) -> Tensor:
        """Each member's expected response, [M, B, T], and zero on padding."""
        return self(lists, responses).exp() @ self.levels * lists.valid

    def cross_entropy(self, lists: Lists, progress: float = 1.0) -> Tensor:
        """Each member's cross-entropy on the logged responses, summed over a list, [M, B].

        Early in training the appeals are mostly noise. A network that could read them would learn to
        cancel them, and they would then be slow to find the signal.
        """
        clicks, early = lists.clicks, progress < _EARLY
        wanted = (1 - (clicks[..., None] - self.levels).abs() / self.levels[1]).clamp(min=0)
        return -((self(lists, clicks, early=early) * wanted).sum(-1) * lists.valid).sum(-1)

    @torch.no_grad()
    def calibrate(self, lists: Lists, total: float) -> None:
        """Have doubt raise the appeals just so far that each member expects `total` of `lists`.

        Training draws the uncertain weights, and prediction takes their means, which understates a
        rare click. The first-order correction overstates it, so the share to apply lies between 0 and 1.
        """

        def expected(share: float) -> Tensor:
            self.lean(torch.tensor([share]))
            return self.means(lists, lists.clicks)[:, lists.valid].sum(1)

        none, full = expected(0).log(), expected(1).log()
        shares = ((math.log(total) - none) / (full - none)).nan_to_num(1).clamp(0, 1)
        self.lean(shares)

    def lean(self, shares: Tensor) -> None:
        """Outside training, let doubt raise the appeal by `shares` [1 or M] of its first-order effect."""
        raise NotImplementedError

    def prior_loss(self, progress: float) -> Tensor:
        """What the priors add to the loss of the whole log, once that share of training is over."""
        raise NotImplementedError


class ClickModel(ResponseModel):
    """M networks that each predict the response to every item of a list.

    A response is one of `levels`. With two levels, 0 and the largest, it may also lie between them.
    With `feedback` the model sees the response to the item before, and so can simulate a user;
    otherwise it never sees a click. With `backbone` it is told that model's code for each item.
    """

    def __init__(
        self,
        schema: Schema,
        kind: Architecture,
        width: int,
        members: int = 1,
        *,
        feedback: bool = False,
        backbone: "FrozenModel | None" = None,
    ) -> None:
        levels = torch.arange(schema.top + 1) if feedback else torch.tensor([0, schema.top])
        super().__init__(levels, schema.top)
        self.feedback, self.backbone = feedback, backbone
        self.encoders = nn.ModuleList([] if backbone else (Encoder(schema, width) for _ in range(members)))
        codes = backbone.width if backbone else CODE
        self.networks = nn.ModuleList(
            _Network(schema, kind, width, codes, len(levels), feedback) for _ in range(members)
        )

    def lean(self, shares: Tensor) -> None:
        for encoder, share in zip(self.encoders, shares.expand(len(self.encoders)).tolist(), strict=True):
            cast(Encoder, encoder).lean(share)

    def encode(self, pool: Pool, rows: Tensor) -> Tensor:
        """[..., M·CODE], the members' codes side by side."""
        if self.backbone:
            return self.backbone(pool, rows)
        return torch.cat([encoder(pool, rows) for encoder in self.encoders], -1)

    def forward(
        self,
        lists: Lists,
        responses: Tensor | None = None,
        codes: Tensor | None = None,
        member: int | None = None,
        early: bool = False,
    ) -> Tensor:
        """Log-probabilities of the levels, [M, B, T, L]. With `feedback`, `responses` [B, T] are needed."""
        codes = self.encode(lists.pool, lists.rows) if codes is None else codes
        previous = None
        if self.feedback:
            assert responses is not None
            previous = nn.functional.pad(responses[:, :-1], (1, 0)) / self.top
        parts = [codes] * len(self.networks) if self.backbone else codes.split(CODE, -1)
        asked = range(len(self.networks)) if member is None else [member]
        logits = torch.stack(
            [self.networks[m](lists, parts[m], previous, early and not self.backbone) for m in asked]
        )
        if logits.shape[-1] == 1:  # the same as below, and several times faster
            return nn.functional.logsigmoid(torch.cat([-logits, logits], -1))
        return nn.functional.pad(logits, (1, 0)).log_softmax(-1)

    def prior_loss(self, progress: float) -> Tensor:
        """What the priors add to the loss of the whole log, summed over the members.

        The ordinary weights' prior comes in over the first half of training. On a small log it
        would otherwise erase the deeper layers before they had found anything.
        """
        shrunk = sum(part.divergence() for part in self.modules() if isinstance(part, VariationalTable))
        weights = [p for name, p in self.named_parameters() if "weight" in name and "norm" not in name]
        decay = nn.utils.parameters_to_vector(weights).square().sum() / (2 * _PRIOR**2)
        return shrunk + min(2 * progress, 1) ** 2 * decay


class FrozenModel:
    """`Codes` from a `ClickModel` that has stopped learning, so each pool need be encoded only once."""

    def __init__(self, model: ClickModel) -> None:
        self.model, self.width = model, CODE * len(model.encoders)
        self._codes: WeakKeyDictionary[Pool, Tensor] = WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @torch.no_grad()
    def __call__(self, pool: Pool, rows: Tensor) -> Tensor:
        if pool not in self._codes:
            blocks = torch.arange(len(pool.order), device=rows.device).split(_BLOCK)
            self._codes[pool] = torch.cat([self.model.encode(pool, block) for block in blocks])
        return lookup(self._codes[pool], rows)

    @torch.no_grad()
    def chances(self, lists: Lists, responses: Tensor | None = None, member: int | None = None) -> Tensor:
        """[M, B, T, L], or [1, B, T, L] for one `member`."""
        return self.model(lists, responses, self(lists.pool, lists.rows), member).exp()

    def expected(self, lists: Lists) -> Tensor:
        """Each member's expected response, [M, B, T], and zero on padding."""
        return self.chances(lists) @ self.model.levels * lists.valid

    def appeal(self, lists: Lists) -> Tensor:
        """[B, T], by the first member."""
        return self(lists.pool, lists.rows.to(self.model.levels.device))[..., 0]
