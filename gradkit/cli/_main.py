"""Parse the command line, and run the two commands that only print."""

import argparse
import inspect
import platform
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import jax

import gradkit as gk
from gradkit import _native
from gradkit.cli._demo import demo
from gradkit.cli._text import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        if args.command == "demo":
            demo(args.text, args.steps, args.out)
        else:
            print(_rules() if args.command == "rules" else _info())
    except (InputError, gk.NonFiniteError) as error:
        print(f"gradkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("gradkit: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradkit", description=gk.__doc__)
    parser.add_argument("--version", action="version", version=f"gradkit {gk.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "train a character-level LSTM, and print its held-out loss, speed and a sample"
    run = commands.add_parser("demo", help=summary, description=summary)
    run.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 or UTF-16 text (default: Python's help)"
    )
    run.add_argument(
        "--steps", type=_count, default=500, metavar="N", help="training steps (default: 500)"
    )
    run.add_argument(
        "--out",
        type=Path,
        default=Path("gradkit-demo"),
        metavar="DIR",
        help="where to save loss.png, if matplotlib is installed (default: gradkit-demo)",
    )
    commands.add_parser("rules", help="list the registered ops")
    commands.add_parser("info", help="show versions and backends")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _rules() -> str:
    rows = [("op", "backward rule", "what it computes")]
    for name, op in sorted(gk.registry().items()):
        kind = "none" if op.bprop is None else "surrogate" if op.surrogate else "exact"
        rows.append((name, kind, (inspect.getdoc(op) or "").partition("\n")[0]))
    return _table(rows)


def _info() -> str:
    rows = [("gradkit", gk.__version__), ("python", platform.python_version())]
    for package in ("jax", "jaxlib", "optax", "numpy", "scipy", "matplotlib"):
        try:
            rows.append((package, metadata.version(package)))
        except metadata.PackageNotFoundError:
            rows.append((package, "not installed"))
    rows.append(("backend", jax.default_backend()))
    rows.append(("devices", f"{jax.device_count()} x {jax.devices()[0].device_kind}"))
    rows.append(("native kernels", _native.describe()))
    return _table(rows)


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
