"""A user's functions as tools: their schemas, finding calls in what a model writes, and making them.

A model's text is only ever read as data. It picks a function from the list by name, and gives it arguments.
"""

import inspect
import json
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import pydantic
from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from playout.domains.text.data.chat import Message, as_messages
from playout.domains.text.data.queries import decode
from playout.domains.text.data.template import ADVICE, MARK, Template, shared_length
from playout.errors import FAILURES, InputError, RewardError, brief
from playout.io.json_text import SURROGATE
from playout.io.objects import import_object
from playout.io.watchdog import watched
from playout.parallel.threads import awaited

LONGEST_ANSWER = 8000  # characters
_XML_CALL = re.compile(r"<function=([^>]*)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_ANY_TYPE = pydantic.ConfigDict(arbitrary_types_allowed=True)


class Tools:
    def __init__(self, name: str, timeout: float | None = None) -> None:
        found = import_object(name)
        functions = [*found] if isinstance(found, list | tuple) else [found]
        if not functions or not all(map(inspect.isroutine, functions)):
            raise InputError(f"{name} should be a list of functions, found {brief(found)}")
        self.functions, self.timeout = {function.__name__: function for function in functions}, timeout
        if len(self.functions) < len(functions) or "<lambda>" in self.functions:
            raise InputError(f"the model calls a tool by its name, so each in {name} needs one of its own")
        self.schemas = [_schema(function) for function in functions]

    def answer(self, call: dict[str, Any]) -> tuple[Message, bool]:
        """The tool's message, and whether it tells of an error."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        failed, said = True, 'write a call with a "name" and an object of "arguments"'
        if name and name not in self.functions:
            said = f"there is no tool {brief(name)}; there is {', '.join(self.functions)}"
        elif name:
            try:
                found = watched(partial(self._call, name, arguments), f"the tool {name}", self.timeout)()
                failed, said = (
                    False,
                    found if isinstance(found, str) else json.dumps(found, ensure_ascii=False, default=str),
                )
            except RewardError:
                said = f"{name} gave no answer in {self.timeout:g} s"
            except pydantic.ValidationError as error:
                said = "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
            except FAILURES as error:
                said = f"{type(error).__name__}: {error}"
        content = ("Error: " * failed + said)[:LONGEST_ANSWER].encode(errors="replace").decode()
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}, failed

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        return awaited(pydantic.validate_call(config=_ANY_TYPE)(self.functions[name])(**arguments))


def _schema(function: Any) -> Any:
    """What transformers makes of it, if it has the types and the docstring that that demands."""
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException):
        parameters = pydantic.TypeAdapter(function, config=_ANY_TYPE).json_schema()
        described = {"name": function.__name__, "description": inspect.getdoc(function) or ""}
        return {"type": "function", "function": described | {"parameters": parameters}}


def tool_call(name: str, arguments: dict[str, Any], number: int = 0) -> dict[str, Any]:
    return {"type": "function", "id": f"call{number:05d}", "function": {"name": name, "arguments": arguments}}


class CallReader:
    """Reads a reply as a message, by the tokeniser's own `response_template` if it has one.

    Otherwise a call is whatever the chat template writes before one, and then JSON or Qwen's XML.
    """

    def __init__(self, template: Template, tools: Tools, stops: Sequence[int]) -> None:
        self.tokenizer, self.schemas, self.stops = template.tokenizer, tools.schemas, stops
        asked, columns = as_messages("a"), {"tools": tools.schemas}
        probe = {"role": "assistant", "content": "", "tool_calls": [tool_call(MARK, {"a": "b"})]}
        before, whole = template.ids(asked, columns, prompt=True), template.ids([*asked, probe], columns)
        self.example = whole[shared_length(before, whole) :]
        if (
            not template.shows_tools
            or self.read(before, self.example).get("tool_calls") != probe["tool_calls"]
        ):
            raise InputError(
                f"the chat template of {self.tokenizer.name_or_path} has no tools, "
                f"or none that Playout can read; {ADVICE}"
            )

    @cached_property
    def opening(self) -> str:
        before = decode(self.tokenizer, self.example).partition(MARK)[0]
        return "".join(re.split(r'\[?\s*\{\s*"name"|<function=', before)[0].split()[-1:])

    def read(self, prompt: list[int], tokens: list[int]) -> Message:
        if getattr(self.tokenizer, "response_template", None):
            try:
                found: Any = self.tokenizer.parse_response(tokens, prefix=prompt, tools=self.schemas)
                calls = [x.get("function", x) for x in found.pop("tool_calls", None) or ()]
            except (AttributeError, LookupError, TypeError, ValueError):
                found, calls = {}, [None]
        else:
            found, calls = self._scan(decode(self.tokenizer, [x for x in tokens if x not in self.stops]))
        message = found | {"role": "assistant", "content": found.get("content") or ""}
        return message | (
            {"tool_calls": [_checked(call, n) for n, call in enumerate(calls)]} if calls else {}
        )

    def _scan(self, text: str) -> tuple[Message, list[Any]]:
        if self.opening:
            content, *pieces = text.split(self.opening)
        else:  # as Llama 3, whose call is a whole reply
            content, *pieces = ["", text] if re.match(r'(<\|\w+\|>)?\s*\{\s*"name"', text) else [text]
        for token in self.tokenizer.all_special_tokens:
            content = content.replace(token, "")
        return {"content": content}, [call for piece in pieces for call in _calls_in(piece)]


def _calls_in(text: str) -> list[Any]:
    if xml := _XML_CALL.search(text):
        return [{"name": xml[1], "arguments": dict(_XML_ARGUMENT.findall(xml[2]))}]
    try:
        found = json.JSONDecoder().raw_decode(re.sub(r"^[^\[{]*", "", text))[0]
    except (ValueError, RecursionError):
        return [None]
    return found if isinstance(found, list) and found else [found]


def _checked(call: Any, number: int) -> dict[str, Any]:
    """One that cannot be read has no name."""
    if isinstance(call, dict) and isinstance(name := call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, dict) and not SURROGATE.search(
            json.dumps(call, ensure_ascii=False, default=str)
        ):
            return tool_call(name, arguments, number)
    return tool_call("", {}, number)
