"""The rollout loop."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from playout.core.batch import Batch, count_rows, map_leaves, select_rows, take, to_device
from playout.core.choose import Choose, Sample, Turn
from playout.core.types import Episodes, Policy, Reward, Step, Task
from playout.errors import InputError, NonFiniteError, no_quiet_end


class _Record(NamedTuple):
    """One step of the episodes in `rows`."""

    rows: Tensor
    obs: Batch
    legal: Tensor | None
    action: Tensor
    logprob: Tensor
    value: Tensor | None
    reward: Tensor | None


@torch.no_grad()
@no_quiet_end()
def rollout(
    task: Task,
    policy: Policy,
    problems: Batch,
    *,
    rng: torch.Generator,
    choose: Choose = Sample(),
    samples: int | Tensor = 1,
    reward: Reward | None = None,
) -> Episodes:
    """Play `samples` whole episodes of each problem, on the device of `rng`.

    `samples` may also be a tensor [P] of counts. Episodes of one problem share one call to
    `policy.begin`. What `reward` gives the finished episodes is added to the task's rewards.
    """
    problems = to_device(problems, rng.device)
    problem = torch.arange(count_rows(problems), device=rng.device)
    memory, starts = policy.begin(problems), problems
    if isinstance(samples, Tensor) or samples != 1:
        problem = problem.repeat_interleave(torch.as_tensor(samples, device=rng.device))
        memory, starts = select_rows(policy, memory, problem), take(problems, problem)
    if len(problem) == 0 or task.horizon < 1:
        raise InputError(f"nothing to play: {len(problem)} episodes with a horizon of {task.horizon}")

    rows = torch.arange(len(problem), device=rng.device)
    truncated = torch.zeros_like(rows, dtype=torch.bool)
    bootstrap = torch.zeros_like(rows, dtype=torch.float32)
    records: list[_Record] = []

    def keep(index: Tensor) -> tuple[Tensor, Any, Step]:
        seen = take((step.obs, step.legal, None, None, step.truncated), index)
        state = select_rows(task, step.state, index)
        return rows[index], select_rows(policy, memory, index), Step(state, *seen)

    step, parts = task.reset(starts, rng), getattr(task, "action_parts", None)
    while True:
        output, memory = policy.step(memory, step.obs)

        # A truncated episode has stayed for this one call, to have its last state valued.
        if output.value is not None and records and (cut := _if_any(step.truncated)) is not None:
            bootstrap[rows[cut]] = output.value[cut].float()
            if not len(index := _others(cut)):
                break
            (rows, memory, step), output = keep(index), take(output, index)

        turn = Turn(output.logits, step.legal, rows, len(records))
        action, logprob = choose(turn, rng) if parts is None else _choose_parts(choose, turn, parts, rng)
        if logprob.isnan().any():
            raise _no_distribution(turn, logprob)
        # Copied, since a task may write its next step into the same tensors.
        obs, legal = map_leaves(_copy, (step.obs, step.legal))
        step = task.step(step.state, action.clone(), rng)
        records.append(_Record(rows, obs, legal, action, logprob, _copy(output.value), _copy(step.reward)))

        done = step.terminated
        cut = torch.ones_like(rows, dtype=torch.bool) if len(records) == task.horizon else step.truncated
        if (cut := _if_any(cut)) is not None:
            done = torch.zeros_like(cut) if done is None else done
            truncated[rows] = cut & ~done
            step = step._replace(truncated=cut)
            if output.value is None:
                done = done | cut
        if (done := _if_any(done)) is not None:
            if not len(index := _others(done)):
                break
            rows, memory, step = keep(index)

    return rewarded(_assemble(records, problems, problem, truncated, bootstrap, choose.temperature), reward)


@no_quiet_end()
def rewarded(episodes: Episodes, reward: Reward | None) -> Episodes:
    """With what `reward` gives them added. All their rewards must be finite."""
    if reward is not None:
        episodes = add_reward(episodes, reward(episodes))
    _check_rewards(episodes)
    return episodes


def add_reward(episodes: Episodes, extra: Tensor) -> Episodes:
    """Add rewards by step, [B, T], or for the whole episode, [B], which its last step is paid."""
    rewards = episodes.rewards
    if not isinstance(extra, Tensor) or extra.shape not in (rewards.shape, rewards.shape[:1]):
        found = list(extra.shape) if isinstance(extra, Tensor) else type(extra).__name__
        shape = list(rewards.shape)
        raise InputError(f"a reward should be a tensor of shape {shape[:1]} or {shape}, found {found}")
    extra = extra.to(rewards)
    if extra.ndim == 1:
        return replace(
            episodes, rewards=rewards.scatter_add(1, episodes.lengths[:, None] - 1, extra[:, None])
        )
    return replace(episodes, rewards=rewards + extra.where(episodes.valid, 0))


def _choose_parts(
    choose: Choose, turn: Turn, counts: list[int], rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Actions [B, K] for a task whose `action_parts` are K counts. Their logits lie side by side."""
    legal = [None] * len(counts) if turn.legal is None else turn.legal.split(counts, 1)
    chosen = []
    for part, (logits, allowed) in enumerate(zip(turn.logits.split(counts, 1), legal, strict=True)):
        chosen.append(choose(own := turn._replace(logits=logits, legal=allowed, part=part), rng))
        if chosen[-1][1].isnan().any():
            raise _no_distribution(own, chosen[-1][1])
    actions, logprobs = zip(*chosen, strict=True)
    return torch.stack(actions, 1), torch.stack(logprobs).sum(0)


def _if_any(flags: Tensor | None) -> Tensor | None:
    return flags if flags is not None and flags.any() else None


def _others(flags: Tensor) -> Tensor:
    return (~flags).nonzero()[:, 0]


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _assemble(
    records: list[_Record],
    problems: Batch,
    problem: Tensor,
    truncated: Tensor,
    bootstrap: Tensor,
    temperature: float,
) -> Episodes:
    """Lay the ragged steps out as [B, T, ...], with one scatter for each field."""
    rows, obs, legal, actions, logprobs, values, rewards = zip(*records, strict=True)
    count, length = len(problem), len(records)
    places = torch.cat([r * length + t for t, r in enumerate(rows)])

    def pad(*steps: Tensor | None, fill: bool = False) -> Any:
        like = next((step for step in steps if step is not None), None)
        if like is None:
            return None
        shape = like.shape[1:]
        whole = [
            like.new_full((len(r), *shape), fill) if s is None else s
            for r, s in zip(rows, steps, strict=True)
        ]
        flat = torch.cat(whole)
        padded = flat.new_full((count * length, *shape), fill).index_copy_(0, places, flat)
        return padded.view(count, length, *shape)

    valid = truncated.new_zeros(count * length).index_fill_(0, places, True).view(count, length)
    paid = pad(*rewards)
    return Episodes(
        problems=problems,
        problem=problem,
        obs=map_leaves(pad, *obs),
        legal=pad(*legal, fill=True),
        actions=pad(*actions),
        logprobs=pad(*logprobs),
        rewards=bootstrap.new_zeros(count, length) if paid is None else paid.float(),
        values=pad(*values),
        valid=valid,
        truncated=truncated,
        bootstrap=bootstrap,
        temperature=temperature,
    )


def _no_distribution(turn: Turn, logprob: Tensor) -> Exception:
    row = int(logprob.isnan().nonzero()[0])
    where = f"episode {int(turn.rows[row])}, step {turn.t}"
    if turn.legal is not None and not turn.legal[row].any():
        return InputError(f"no action is legal in {where}; a task must end an episode that cannot go on")
    return NonFiniteError(f"the policy's logits are not finite in {where}")


def _check_rewards(episodes: Episodes) -> None:
    if not episodes.rewards.sum().isfinite() and len(wrong := (~episodes.rewards.isfinite()).nonzero()):
        row, t = wrong[0].tolist()
        raise NonFiniteError(
            f"the reward is {float(episodes.rewards[row, t])} in episode {row}, step {t}, "
            f"after the actions {episodes.actions[row, : t + 1].tolist()}"
        )
