"""Episodes of several turns, in which tools or an environment answer the model.

An episode's steps are the tokens that the model chose. What it is shown in between is part of what it
observes, so no algorithm needs to know of it. A sampled token is never decoded and encoded again.
"""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from playout.core.choose import Choose
from playout.core.collectors import Rollout, Sampler
from playout.core.episodes import sequences
from playout.core.types import Episodes
from playout.domains.text.config import TextConfig
from playout.domains.text.data.chat import Message, Messages, as_messages, followed, is_message
from playout.domains.text.data.queries import Query
from playout.domains.text.data.template import MARK
from playout.domains.text.models import context_length
from playout.domains.text.rewards.functions import as_number, taken_by
from playout.domains.text.servers.sampler import ServerSampler
from playout.domains.text.task import Detokenizer, Note, TextRollout, TextTask, Transcript, transcribed
from playout.domains.text.tools import CallReader, Tools, tool_call
from playout.domains.text.tuned import TunedModel
from playout.errors import FAILURES, InputError, PlayoutError, RewardError, brief, describe
from playout.io.objects import import_object
from playout.io.watchdog import watched
from playout.parallel.threads import at_once, awaited

_MOST_CALLS = 16  # in a turn


class Answer(NamedTuple):
    messages: Messages
    """None of them ends the episode."""
    reward: float | None = None
    errors: int = 0


class Environment:
    """An object with `respond(messages)`, or such a function. Of a class, each episode gets its own instance.

    The method, and a class's constructor, also get those of the prompt's columns that they take.
    """

    def __init__(self, name: str, timeout: float | None) -> None:
        self.name, self.source, self.timeout = name, import_object(name), timeout
        if not (
            hasattr(self.source, "respond") or (callable(self.source) and not inspect.isclass(self.source))
        ):
            raise InputError(
                f"{name} should be a function of the messages, or have a method respond(messages)"
            )

    def begin(self, columns: dict[str, Any]) -> Callable[[Messages], Answer]:
        @cache
        def responder() -> Any:
            found = self.source
            if inspect.isclass(found):
                found = found(**taken_by(inspect.signature(found), columns))
            return getattr(found, "respond", found)

        def respond(messages: Messages) -> Answer:
            try:
                offered = taken_by(inspect.signature(responder()), columns, after=1)
                return self._answer(awaited(responder()(copy.deepcopy(messages), **offered)))
            except PlayoutError:
                raise
            except FAILURES as error:
                raise RewardError(
                    f"{self.name} raised {describe(error)} after {brief(messages[-1])}"
                ) from error

        return watched(respond, f"the environment {self.name}", self.timeout)

    def _answer(self, found: Any) -> Answer:
        said, reward = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
        messages: Any = [] if said is None else [said] if isinstance(said, dict) else as_messages(said)
        if (
            not isinstance(messages, list)
            or not all(map(is_message, messages))
            or not (reward is None or math.isfinite(as_number(reward)))
        ):
            raise RewardError(
                f"{self.name} should return text, messages or None, alone or with a reward; "
                f"found {brief(found)}"
            )
        return Answer(messages, None if reward is None else as_number(reward))


@dataclass
class _Episode:
    query: Query
    transcript: Transcript
    respond: Callable[[Messages], Answer] | None

    @property
    def tokens(self) -> list[int]:
        """All that the model has seen and written."""
        _, actions, _, note = self.transcript
        return self.query.tokens + note.spliced(actions)[0] + note.shown.get(len(actions), [])

    @property
    def messages(self) -> Messages:
        assert self.transcript.note.messages is not None
        return self.transcript.note.messages


class Dialogue:
    """Makes a `Sampler` of single turns into one of whole episodes."""

    def __init__(self, config: TextConfig, tuned: TunedModel, texts: Detokenizer) -> None:
        self.template, self.texts, self.max_turns = tuned.template, texts, config.max_turns
        self.policy, self.room = tuned.policy, context_length(tuned.policy.model.config) or math.inf
        self.tools = Tools(config.tools, config.tool_timeout) if config.tools else None
        self.reader = self.tools and CallReader(self.template, self.tools, texts.task.stop_tokens)
        self.environment = (
            Environment(config.environment, config.reward_timeout) if config.environment else None
        )

    @property
    def answers(self) -> bool:
        """Whether anything answers the model. If not, an episode is one turn."""
        return bool(self.tools or self.environment)

    def around(self, sampler: Sampler, servers: ServerSampler | None = None) -> Sampler:
        """With `servers` every rank has all the episodes, so the leader alone calls the user's code."""
        if not self.answers:
            return sampler
        shared = servers.shared if servers else None
        return lambda: TextRollout(partial(self._play, sampler(), servers), shared)

    def _play(
        self,
        rollout: Rollout,
        servers: ServerSampler | None,
        task: TextTask,
        problems: list[Query],
        counts: list[int],
        choose: Choose,
        rng: torch.Generator,
    ) -> Episodes:
        room = min(self.room, servers.room if servers else math.inf)
        live = every = [self._begin(n, query) for n, query in enumerate(problems) for _ in range(counts[n])]
        for turn in range(1, self.max_turns + 1):
            alike = defaultdict(list)  # episodes that have gone the same way share a pass over their tokens
            for episode in live:
                alike[tuple(episode.tokens)].append(episode)
            queries, live = [Query([*x]) for x in alike], [x for group in alike.values() for x in group]
            sizes = torch.tensor([*map(len, alike.values())], device=rng.device)
            drawn = rollout(task, self.policy, queries, rng=rng, choose=choose, samples=sizes)
            for episode, tokens, logprobs in zip(
                live, sequences(drawn), drawn.logprobs.tolist(), strict=True
            ):
                self._add_reply(episode, [*tokens], logprobs[: len(tokens)])

            live = [x for x in live if x.transcript.actions[-1] in task.stop_tokens]
            calls = [partial(self._answer, episode, turn == self.max_turns) for episode in live]
            answers = servers.on_leader(partial(_gathered, calls)) if servers else _gathered(calls)
            left = room - task.horizon if turn < self.max_turns else 0
            live = [x for x, answer in zip(live, answers, strict=True) if self._add_answer(x, answer, left)]
            if not live:
                break
        return transcribed(problems, [x.transcript for x in every], rng.device, choose.temperature)

    def _begin(self, problem: int, query: Query) -> _Episode:
        figures = dict.fromkeys(["turns", *["tool_calls", "tool_errors"] * bool(self.tools)], 0.0)
        transcript = Transcript(problem, [], [], Note(messages=[], figures=figures))
        respond = self.environment.begin(query.prompt.columns) if self.environment else None
        return _Episode(query, transcript, respond)

    def _add_reply(self, episode: _Episode, tokens: list[int], logprobs: list[float]) -> None:
        before = episode.tokens
        if self.reader and tokens[-1] in self.texts.task.stop_tokens:
            episode.messages.append(self.reader.read(before, tokens))
        else:
            episode.messages.extend(
                as_messages(self.texts.response(Query(before), tokens, special=False), "assistant")
            )
        episode.transcript.actions.extend(tokens)
        episode.transcript.logprobs.extend(logprobs)
        episode.transcript.note.figures["turns"] += 1

    def _answer(self, episode: _Episode, last: bool) -> Answer:
        """An environment hears even the last turn, which it may reward."""
        if self.tools and (calls := episode.messages[-1].get("tool_calls")):
            found = [] if last else [self.tools.answer(call) for call in calls[:_MOST_CALLS]]
            return Answer([message for message, _ in found], None, sum(failed for _, failed in found))
        if episode.respond:
            return episode.respond(followed(episode.query.prompt.text, episode.messages))
        return Answer([])

    def _add_answer(self, episode: _Episode, answer: Answer, room: float) -> bool:
        """Whether the model has another turn, for which all so far must fit in `room`."""
        _, actions, _, note = episode.transcript
        if answer.reward is not None:
            note.rewards["environment"] = note.rewards.get("environment", 0) + answer.reward
        if called := "tool_calls" in episode.messages[-1]:
            note.figures["tool_calls"] += len(answer.messages)
            note.figures["tool_errors"] += answer.errors
        if not answer.messages:
            return False
        episode.messages.extend(answer.messages)
        shown = self._between(answer.messages, called, episode.query.prompt.columns)
        if len(episode.tokens) + len(shown) > room:
            return False
        note.shown[len(actions)] = shown
        return True

    def _between(self, messages: Messages, called: bool, columns: dict[str, Any]) -> list[int]:
        """What the template writes from the end of a reply to the start of the next.

        It is found after a stand-in for the reply, since a template may rewrite a real one.
        """
        reply: Message = {"role": "assistant", "content": "" if called else MARK}
        if called:
            reply["tool_calls"] = [tool_call(messages[0]["name"] or "a", {"a": MARK})]
        columns = columns | {"tools": self.tools and self.tools.schemas}
        text = self.template.render([*as_messages("a"), reply, *messages], columns, prompt=True)
        tokens = self.template.tokens(text.partition(MARK)[2])
        end = next((n for n, token in enumerate(tokens) if token in self.texts.task.stop_tokens), -1)
        return tokens[end + 1 :]


def _gathered(calls: Sequence[Callable[[], Answer]]) -> list[Answer]:
    return at_once(calls).get()
