"""The serve command."""

import argparse
import contextlib
import json
import shlex
import signal
import sys
from datetime import UTC, datetime
from typing import Any

from marin_dagster import launch
from marin_dagster.cli.command import Reply, add_command, add_lab_option, positive, positive_size
from marin_dagster.cli.engines import add_engine_options, endpoint_of, engine_of
from marin_dagster.cli.oneoff import model_named, reach_lab_models
from marin_dagster.cli.opening import open_lab, store_of
from marin_dagster.inference.access import DEFAULT_TOKEN_HOURS, Access, RequestLimits


def register(commands: Any) -> None:
    parser = add_command(commands, "serve", serve)
    parser.add_argument(
        "model", metavar="MODEL", help="an artifact's name, a Hugging Face folder, a hub id or an endpoint's URL"
    )
    parser.add_argument("--name", help="what clients call the model; default: MODEL")
    parser.add_argument("--compute", metavar="PROFILE", default="default", help="a compute profile of the lab")
    add_lab_option(parser)
    add, usual = parser.add_argument_group("access").add_argument, RequestLimits()
    add("--port", type=int, default=8000, metavar="N", help="to listen on, where 0 takes a free one; default: 8000")
    add("--host", default=Access.host, help=f"any but loopback brings a token for {DEFAULT_TOKEN_HOURS:g} hours")
    add("--token-hours", type=float, metavar="HOURS", help="require a bearer token, which expires after so long")
    add("--public", action="store_true", help="require no token, whatever the host")
    add(
        "--max-requests",
        type=positive,
        default=usual.max_requests,
        metavar="N",
        help="open at once; default: %(default)s",
    )
    add(
        "--max-request-bytes",
        type=positive_size,
        default=usual.max_request_bytes,
        metavar="SIZE",
        help="of one request, as in 20MB; default: %(default)s",
    )
    add(
        "--max-completions",
        type=positive,
        default=usual.max_completions,
        metavar="N",
        help="for one request; default: %(default)s",
    )
    add_engine_options(parser)


def serve(args: argparse.Namespace, reply: Reply) -> None:
    """Serve a model at an OpenAI-compatible endpoint, until Ctrl-C."""
    from marin_dagster.cli.console import ConsoleWatcher

    access = Access(host=args.host, port=args.port, token_hours=args.token_hours, public=args.public)
    limits = RequestLimits(
        max_requests=args.max_requests, max_request_bytes=args.max_request_bytes, max_completions=args.max_completions
    )
    engine = engine_of(args)
    reach_lab_models()
    if args.file or args.compute not in ("default", "cpu"):
        lab, store = open_lab(args, args.file)
        profiles = lab.compute.profiles
    else:
        store, profiles = store_of(args), None
    endpoint = endpoint_of(args)
    model = endpoint or model_named(args.model, store)
    print("Starting the server.", file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        launch.serve(
            model,
            store,
            engine=engine,
            name=args.name or (endpoint.model or "model" if endpoint else args.model),
            access=access,
            limits=limits,
            compute=args.compute,
            profiles=profiles,
            watcher=ConsoleWatcher(bars=False, failures=False),
        ) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        expires = server.expires and datetime.fromtimestamp(server.expires, UTC).isoformat(timespec="seconds")
        lines = [f"Serving {server.model} at {server.url}"]
        lines += [f"From other machines: {server.outside_url}"] * (server.outside_url != server.url)
        lines += [f"Token, until {expires}: {server.api_key}"] * bool(expires)
        lines += ["It is public: anyone who can reach it can use it."] * access.public
        lines += [f"Try: {_example(server)}"]
        where = {"url": server.url, "outside_url": server.outside_url, "model": server.model}
        reply({**where, "api_key": server.api_key, "expires": expires}, "\n".join([*lines, "Ctrl-C stops it."]))
        server.wait()


def _example(server: launch.Server) -> str:
    """A plain completion, since a base model has no chat template."""
    body = json.dumps({"model": server.model, "prompt": "The", "max_tokens": 16})
    token = ["-H", "Authorization: Bearer TOKEN"] * bool(server.api_key)
    return shlex.join(["curl", f"{server.url}/completions", "-H", "Content-Type: application/json", *token, "-d", body])
