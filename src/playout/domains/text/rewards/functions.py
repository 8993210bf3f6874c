"""A user's Python function as a reward, in Playout's form or in TRL's."""

import copy
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from playout.domains.text.data.chat import Messages, Text, as_messages, plain
from playout.domains.text.data.prompts import Prompt
from playout.errors import FAILURES, InputError, NonFiniteError, PlayoutError, RewardError, brief, describe
from playout.io.watchdog import watched
from playout.parallel.threads import awaited

Style = Literal["text", "trl"]
Parts = dict[str, Tensor]
"""Named scores on the CPU, each [B], with NaN where a response was not judged. A lone one has no name."""
_COMPLETIONS = {"completions", "completion_ids"}


class Response(NamedTuple):
    text: str
    """Of the last turn, with no special tokens."""
    tokens: Sequence[int] = ()
    messages: Messages | None = None
    """All the turns, if there may be several."""

    @property
    def said(self) -> Text:
        return self.messages or self.text


class RewardFunction(ABC):
    waits = False
    """Whether it mostly waits for something else, so that others should run meanwhile."""

    @abstractmethod
    def parts(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Parts: ...

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str | Response]) -> Tensor:
        """A finite score for each response, on the CPU."""
        found = self.parts(prompts, [Response(x) if isinstance(x, str) else x for x in responses])
        return torch.stack([*found.values()]).nansum(0)

    def check(self, prompt: Prompt) -> None:  # noqa: B027
        """Raises if it cannot judge responses to such a prompt."""

    def digest(self) -> str:
        """What tells this reward from a changed one. A function may be mended before a run is resumed."""
        return "a function"


class PythonReward(RewardFunction):
    """Calls `f(queries, responses, **columns)`, or by keyword as TRL does. It gets only what it takes."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        timeout: float | None = None,
        style: Style | None = None,
    ) -> None:
        if not callable(function):
            raise InputError(f"{name} should be a function, found {type(function).__name__}")
        self.name, self.function, self.style = name, function, style
        self.signature = inspect.signature(function)
        self.waits = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._watched = watched(self._call, f"the reward {name}", timeout)

    def check(self, prompt: Prompt) -> None:
        if error := self._misfit(self._style(prompt), prompt):
            columns = ", ".join(prompt.columns) or "none"
            raise InputError(
                f"{self.name} should take (queries, responses), or TRL's keywords, and any of the prompts' "
                f"other columns ({columns}): {error}"
            )

    def parts(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Parts:
        PythonReward.check(self, prompts[0])
        try:
            found = self._watched(prompts, responses)
        except PlayoutError:
            raise
        except FAILURES as error:
            raise self._culprit(prompts, responses, error) from error
        if not isinstance(found, Mapping):
            rows = [x if isinstance(x, Mapping) else {"": x} for x in self._one_each(found, len(responses))]
            found = {key: [row.get(key) for row in rows] for row in rows for key in row}
        if not found:
            raise InputError(f"{self.name} should return {len(responses)} numbers, found an empty dict")
        return {str(key): self._scores(values, prompts, responses) for key, values in found.items()}

    def _style(self, prompt: Prompt) -> Style:
        """TRL's, where the function cannot have meant to get the queries first and the responses second."""
        if self.style:
            return self.style
        names = [*self.signature.parameters]
        in_order = names[1:2] == ["completions"] and names[0] not in prompt.columns
        if _COMPLETIONS & {*names} and not (in_order and "completion_ids" not in names):
            return "trl"
        return "trl" if self._misfit("text", prompt) and not self._misfit("trl", prompt) else "text"

    def _misfit(self, style: Style, prompt: Prompt) -> TypeError | None:
        arguments, keywords = self._arguments(style, [prompt], [Response("")])
        try:
            self.signature.bind(*arguments, **keywords)
        except TypeError as error:
            return error
        return None

    def _arguments(
        self, style: Style, prompts: Sequence[Prompt], responses: Sequence[Response]
    ) -> tuple[list[Any], dict[str, Any]]:
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in prompts[0].columns}
        if style == "text":
            arguments = [[plain(prompt.text) for prompt in prompts], [x.text for x in responses]]
            return arguments, taken_by(self.signature, columns, after=2)
        pairs = zip(prompts, responses, strict=True)
        columns["prompts"] = copy.deepcopy([prompt.text for prompt in prompts])
        columns["completions"] = copy.deepcopy(
            [
                x.text if isinstance(prompt.text, str) else as_messages(x.said, "assistant")
                for prompt, x in pairs
            ]
        )
        return [], taken_by(self.signature, columns | {"completion_ids": [[*x.tokens] for x in responses]})

    def _call(self, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Any:
        arguments, keywords = self._arguments(self._style(prompts[0]), prompts, responses)
        found = awaited(self.function(*arguments, **keywords))
        return list(found) if inspect.isgenerator(found) else found

    def _one_each(self, found: Any, count: int) -> list[Any]:
        if (
            not hasattr(found, "__iter__")
            or getattr(found, "ndim", 1) == 0
            or len(found := list(found)) != count
        ):
            raise InputError(f"{self.name} should return {count} numbers, found {brief(found)}")
        return found

    def _scores(self, values: Any, prompts: Sequence[Prompt], responses: Sequence[Response]) -> Tensor:
        values = self._one_each(values, len(responses))
        for prompt, response, value in zip(prompts, responses, values, strict=True):
            if value is not None and not abs(as_number(value)) <= torch.finfo(torch.float32).max:
                raise NonFiniteError(
                    f"{self.name} returned {brief(value)} for {sample_words(prompt, response)}"
                )
        return torch.tensor([*map(as_number, values)], device="cpu")

    def _culprit(
        self, prompts: Sequence[Prompt], responses: Sequence[Response], error: BaseException
    ) -> RewardError:
        """Tries the samples one at a time, to name the one that fails."""
        as_text = self._style(prompts[0]) == "text" and "completions" in self.signature.parameters
        hint = ". If it expects messages, as in TRL, give --reward-style trl" * as_text
        for prompt, response in zip(prompts, responses, strict=True):
            try:
                self._watched([prompt], [response])
            except FAILURES as alone:
                return RewardError(
                    f"{self.name} raised {describe(alone)} for {sample_words(prompt, response)}{hint}"
                )
        first = sample_words(prompts[0], responses[0])
        return RewardError(f"{self.name} raised {describe(error)} for a batch that starts with {first}{hint}")


def taken_by(signature: inspect.Signature, offered: Mapping[str, Any], after: int = 0) -> dict[str, Any]:
    """Those keywords that a function takes, `after` some arguments by position."""
    parameters = [*signature.parameters.values()]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    first, rest = (
        {parameter.name for parameter in part} for part in (parameters[:after], parameters[after:])
    )
    return {name: x for name, x in offered.items() if name in rest or (takes_any and name not in first)}


def as_number(value: Any) -> float:
    """NaN if it is none."""
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def sample_words(prompt: Prompt, response: Response) -> str:
    return f"the query {plain(prompt.text)!r} and the response {response.text!r}"
