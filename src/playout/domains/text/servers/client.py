"""A client of one vLLM server: its completions, and the routes that change its weights."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import urllib3

from playout.domains.text.task import TextTask
from playout.errors import InputError, UnavailableError, brief
from playout.parallel.threads import AT_ONCE

RETRY = urllib3.Retry(
    total=4,
    backoff_factor=0.5,
    allowed_methods=None,
    status_forcelist=(429, 502, 503, 504),
    raise_on_status=False,
)
_TIMEOUT = urllib3.Timeout(connect=10, read=3600)  # nothing arrives until a response is whole
_SWITCHED_ON_BY = {
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
}
# What is left out would come from the model's generation_config.json.
_WHOLE_DISTRIBUTION = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,
}


class Card(NamedTuple):
    """What a server says of the model that it was started with."""

    id: str
    root: str
    max_model_len: int


class Response(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def address(url: str) -> str:
    """`url` with a scheme, and without the /v1 that OpenAI's clients want."""
    with suppress(ValueError):
        parts = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.host and not parts.host.isdecimal():
            return parts.url.rstrip("/").removesuffix("/v1")
    raise InputError(f"server should be an address such as http://127.0.0.1:8000, found {brief(url)}")


class Server:
    """Any fault that retrying does not cure is an `UnavailableError`."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.http = urllib3.PoolManager(maxsize=AT_ONCE, retries=RETRY, timeout=_TIMEOUT)
        self.adapter: str | None = None
        self.reloaded = False
        self.untuned_parts: list[str] = []
        """Folders of weights that reloading the server's own model would not bring back."""

    @cached_property
    def card(self) -> Card:
        return self._call("/v1/models", read=lambda found: Card(*(found["data"][0][x] for x in Card._fields)))

    def complete(
        self, task: TextTask, prompt: list[int], count: int, temperature: float, seed: int
    ) -> list[Response]:
        if temperature == 0 and count > 1:  # which vLLM refuses
            return self.complete(task, prompt, 1, 0, seed) * count
        request = {
            "model": self.adapter or self.card.id,
            "prompt": prompt,
            "n": count,
            "temperature": temperature,
            "seed": seed,
            "max_tokens": task.horizon,
            "stop_token_ids": [*task.stop_tokens],
            "logprobs": 0,
            "return_token_ids": True,
        }
        responses = self._call("/v1/completions", request | _WHOLE_DISTRIBUTION, _responses)
        whole = [x for x in responses if len(x.tokens) == task.horizon or {*x.tokens} & {*task.stop_tokens}]
        if len(whole) != count:
            raise UnavailableError(
                f"{self.url} cut a response short: it is shutting down, or needs --generation-config vllm"
            )
        return responses

    def load_adapter(self, folder: Path) -> None:
        """The folder's name must be new: under an old one, the prefix cache serves the old adapter's keys."""
        self._call("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        self.adapter = folder.name

    def load_weights(self, path: Path | str) -> None:
        self.reloaded = True  # even if it fails: that leaves the server with no weights at all
        self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(path)}})
        self._call("/reset_prefix_cache?reset_running_requests=true", {})

    def restore(self) -> None:
        """Go back to the model that the server was started with."""
        if adapter := self.adapter:
            self.adapter = None
            self._call("/v1/unload_lora_adapter", {"lora_name": adapter})
        if self.reloaded:
            for path in (*self.untuned_parts, self.card.root):
                self.load_weights(path)
            self.reloaded = False

    def _call(self, route: str, body: Any = None, read: Callable[[Any], Any] | None = None) -> Any:
        try:
            method = "GET" if body is None else "POST"
            answer = self.http.request(method, self.url + route, json=body, redirect=False)
        except urllib3.exceptions.MaxRetryError as error:
            cause = error.reason and (error.reason.__cause__ or error.reason.args[-1])
            raise UnavailableError(f"{self.url} does not answer ({cause})") from None
        if answer.status != 200:
            raise UnavailableError(f"{self.url} {_refusal(route, answer)}")
        try:
            return read and read(answer.json())
        except (LookupError, TypeError, ValueError):
            raise UnavailableError(f"{self.url} does not answer {route} as vLLM does") from None


def _responses(completion: Any) -> list[Response]:
    choices = sorted(completion["choices"], key=lambda choice: choice["index"])
    return [Response([*x["token_ids"]], [*x["logprobs"]["token_logprobs"]]) for x in choices]


def _refusal(route: str, answer: urllib3.BaseHTTPResponse) -> str:
    with suppress(LookupError, TypeError, ValueError):
        return f"answered {route} with: {answer.json()['error']['message']}".rstrip(".")
    if answer.status == 404 and route in _SWITCHED_ON_BY:
        return f"was started without {_SWITCHED_ON_BY[route]}"
    return f"answered {route} with: {answer.status} {answer.reason}"
