"""Conversations as plain transcripts, from OpenAI's messages and ShareGPT's turns."""

import json
from collections.abc import Iterator
from typing import Any

CHAT_FIELDS = ("messages", "conversations", "conversation")
_SPEAKERS = {"human": "User", "gpt": "Assistant", "observation": "Tool", "function": "Tool"}


def transcript(turns: Any) -> str | None:
    """A paragraph for each turn. None if this is not a list of turns that can be written out in full."""
    if not isinstance(turns, list):
        return None
    try:
        return "\n\n".join(paragraph for turn in turns for paragraph in _paragraphs(turn))
    except (KeyError, TypeError, AttributeError):
        return None


def _paragraphs(turn: dict[str, Any]) -> Iterator[str]:
    role = turn.get("role") or turn["from"]
    speaker = _SPEAKERS.get(role.lower(), role.replace("_", " ").capitalize())
    speaker += f" ({turn['name']})" if turn.get("name") else ""
    calls = [call.get("function") or call for call in turn.get("tool_calls") or ()]
    calls += [turn["function_call"]] if turn.get("function_call") else []
    said = [turn[name] for name in ("content", "value", "text") if name in turn]
    if not said and not calls:
        raise KeyError("content")
    if content := _content(next((one for one in said if one is not None), "")):
        yield f"{speaker}: {content}"
    for call in calls:
        arguments = call.get("arguments") or ""
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, sort_keys=True)
        yield f"{speaker} calls {call['name']}({written})"


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_content, content))
    return _content(content["text"]) if content.get("text") is not None else f"[{content['type']}]"
