"""Responses that someone else wrote, as episodes whose steps are the tokens to learn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from playout.core.types import Episodes
from playout.domains.text.data.chat import Messages, Text, as_messages, followed, is_prefilled, plain
from playout.domains.text.data.labels import Label
from playout.domains.text.data.queries import Query
from playout.domains.text.data.template import (
    ADVICE,
    MARK,
    Template,
    shared_length,
    uses_tools,
    without_old_turns,
)
from playout.domains.text.task import Note, Transcript, transcribed
from playout.errors import InputError


class Example(NamedTuple):
    tokens: list[int]
    learned: list[range]
    """The stretches to learn, in order. The last ends the example, and none has its first token."""


@dataclass
class Encoder:
    template: Template
    stops: Sequence[int]
    longest: int
    chat: bool = False
    """Whether a plain prompt and its response become a user's message and the reply."""
    fates: Counter[str] = field(default_factory=Counter)

    def examples(self, label: Label) -> list[Example]:
        """Those of a demonstration, or one for each of a pair. None if a response has nothing to learn."""
        prompt, responses = label.prompt, label.responses
        if any(isinstance(x, list) for x in (prompt, *responses)) or (self.chat and prompt):
            if len(responses) > 1:  # both must follow the same turns
                prompt = self._fitted(
                    as_messages(prompt), max(responses, key=lambda x: len(plain(x))), label.columns
                )
            found = [self._conversation(prompt, response, label.columns) for response in responses]
        else:
            found = [self._plain(plain(prompt), plain(x), whole=len(responses) == 1) for x in responses]
        if not all(found):
            self.fates[f"were skipped, having nothing to learn in their first {self.longest} tokens"] += 1
            return []
        if len(found) == 1:
            return found[0]
        if any(len(examples) > 1 for examples in found):
            self.fates["count only their last turns, since the chat template rewrites the earlier ones"] += 1
        pair = [examples[-1] for examples in found]
        # What the two have in common cancels in the loss, so it is part of their prompt.
        common = shared_length(*(example.tokens for example in pair))
        if not 0 < common < min(len(example.tokens) for example in pair):
            self.fates[f"were skipped, being no two responses to one prompt in {self.longest} tokens"] += 1
            return []
        return [
            Example(tokens, [x for y in learned if (x := range(max(y.start, common), y.stop))])
            for tokens, learned in pair
        ]

    def _plain(self, prompt: str, response: str, whole: bool) -> list[Example]:
        """If a text with no prompt is too long, and is wanted `whole`, it goes on in further examples."""
        template, end = self.template, self.template.tokenizer.eos_token_id
        before, tokens = (template.opened(template.tokens(text)) for text in (prompt, prompt + response))
        tokens += [end] * (end is not None and tokens[-1:] != [end])
        if prompt or not whole:
            if not (start := shared_length(before, tokens)):  # the first token must follow something
                tokens, start = [end or 0, *tokens], 1
            return self._cut(tokens, start)
        pieces = [tokens[n : n + self.longest] for n in range(0, len(tokens) - 1, self.longest - 1)]
        return [Example(piece, [range(1, len(piece))]) for piece in pieces]

    def _conversation(self, prompt: Text, response: Text, columns: Mapping[str, Any]) -> list[Example]:
        """Each reply is learned as the template writes it while it is the last.

        One example serves for as long as the template leaves the earlier turns as they were.
        """
        messages, examples = followed(prompt, response), list[Example]()
        if uses_tools(messages, columns) and not self.template.shows_tools:
            raise InputError(f"the rows have tools, which the model's chat template leaves out; {ADVICE}")
        for end in range(len(messages) - len(as_messages(response)) + 1, len(messages) + 1):
            if end > 1 and messages[end - 1]["role"] == "assistant":
                for example in self._reply(messages[:end], columns):
                    if examples and example.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                        example = Example(example.tokens, examples.pop().learned + example.learned)
                    examples.append(example)
        return examples

    def _reply(self, messages: Messages, columns: Mapping[str, Any]) -> list[Example]:
        """The last message, from where the model would begin it to its end of turn."""
        ids, before = self.template.ids, messages[:-1]
        if len(tokens := ids(messages, columns)) > self.longest:
            before = self._fitted(before, messages[-1:], columns)
            tokens = ids(before + messages[-1:], columns)
        opening = [] if is_prefilled(before) else ids(before, columns, prompt=True)
        if not opening or (start := shared_length(opening, tokens)) < len(opening):
            # Some templates write the turns otherwise once there is a reply.
            start = shared_length(ids(before + as_messages(MARK, "assistant"), columns), tokens)
        end = next((n for n in range(start, len(tokens)) if tokens[n] in self.stops), None)
        ending = [self.template.tokenizer.eos_token_id or self.stops[0]] if end is None else [tokens[end]]
        return self._cut(tokens[:end] + ending, start)

    def _fitted(self, prompt: Messages, response: Text, columns: Mapping[str, Any]) -> Messages:
        def fits(kept: Messages) -> bool:
            return len(self.template.ids(kept + as_messages(response, "assistant"), columns)) <= self.longest

        if len(kept := without_old_turns(prompt, fits)) < len(prompt):
            self.fates[f"lost their oldest turns, to fit in {self.longest} tokens"] += 1
        return kept

    def _cut(self, tokens: list[int], start: int) -> list[Example]:
        if start >= min(len(tokens), self.longest):
            return []
        if len(tokens) > self.longest:
            self.fates[f"had a response cut short, to fit in {self.longest} tokens; see --max-length"] += 1
        return [Example(tokens := tokens[: self.longest], [range(start, len(tokens))])]


def as_episodes(groups: Sequence[Sequence[Example]], device: torch.device) -> Episodes:
    """The examples of a group share a pass over the tokens that they all begin with."""
    queries, transcripts = [], list[Transcript]()
    for problem, group in enumerate(groups):
        shared = min(min(x.learned[0].start, shared_length(group[0].tokens, x.tokens)) for x in group)
        queries.append(Query(group[0].tokens[:shared]))
        transcripts += [_transcript(problem, example, shared) for example in group]
    return transcribed(queries, transcripts, device)


def _transcript(problem: int, example: Example, seen: int) -> Transcript:
    actions, note = list[int](), Note()
    for stretch in example.learned:
        note.shown[len(actions)] = example.tokens[seen : stretch.start]
        actions += example.tokens[stretch.start : (seen := stretch.stop)]
    return Transcript(problem, actions, [0.0] * len(actions), note)
