"""One chat completion. Faults that may pass are tried again, and none is ever taken for an answer."""

import json
import os
import random
import threading
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from marin_dagster.core import UserError
from marin_dagster.core.remote import PASSING_STATUSES
from marin_dagster.data.accounts import excerpt
from marin_dagster.data.judging.judge import Judge

FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0
_MOST_BYTES = 16 << 20
_DEFAULTS = {"temperature": 0, "max_tokens": 512}
_REMEDIES = {
    400: "If the prompt is too long for the model, lower characters. Otherwise check the judge's options.",
    401: "Set the judge's api_key_env to a variable that holds a valid key.",
    403: "Check that the key in api_key_env may use this model.",
    404: "Check the model's name, and that the url ends in /v1.",
}


class Client:
    """Several threads may share it. Setting `stopped` ends their waits."""

    def __init__(self, judge: Judge) -> None:
        self._judge, self.stopped = judge, threading.Event()
        self._key = os.environ.get(judge.api_key_env, "").strip() if judge.api_key_env else ""
        if judge.api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UserError("The variable that the judge's api_key_env names holds no key where the job runs. Set it.")

    def complete(self, prompt: str) -> str:
        judge, pause = self._judge, 0.0
        options = {name: value for name, value in {**_DEFAULTS, **judge.options}.items() if value is not None}
        body = {**options, "model": judge.model, "messages": [{"role": "user", "content": prompt}]}
        request = Request(f"{judge.url}/chat/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        request.add_header("User-Agent", "marin-dagster")
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        cause = "it was stopped"
        for attempt in range(int(judge.retries) + 1):
            if self.stopped.wait(min(pause, _LONGEST_PAUSE)):
                break
            pause = FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
            try:
                with urlopen(request, timeout=judge.timeout) as response:
                    data = response.read(_MOST_BYTES)
                    if response.length and len(data) < _MOST_BYTES:
                        raise ConnectionError(None, "its answer was cut short")
                return self._content(data)
            except HTTPError as error:
                cause = f"it answered {error.code}: {self._quoted(error)}"
                if error.code not in PASSING_STATUSES and error.code < 500:
                    raise self._error(cause, _REMEDIES.get(error.code, "Check its url.")) from None
                if (asked := error.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, float(asked))
            except (OSError, HTTPException) as error:
                reason = error.reason if isinstance(error, URLError) else error
                cause = getattr(reason, "strerror", None) or type(reason).__name__
        raise self._error(cause, "Run again once it is well. Its answers so far are kept.")

    def _content(self, data: bytes) -> str:
        try:
            content = json.loads(data)["choices"][0]["message"].get("content") or ""
            text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(f"this is no chat completion: {self._shown(data)}", "Check its url.") from None
        return text.encode(errors="replace").decode()

    def _quoted(self, error: HTTPError) -> str:
        try:
            with error:
                return self._shown(error.read(1 << 16))
        except (OSError, HTTPException):
            return str(error.reason)

    def _shown(self, data: bytes) -> str:
        text = " ".join(data.decode(errors="replace").split())
        return excerpt(text.replace(self._key, "***") if self._key else text)

    def _error(self, cause: str, remedy: str) -> UserError:
        return UserError(f"The judge {self._judge.model} at {self._judge.url} failed: {cause.rstrip('.')}. {remedy}")
