"""The ``sb3-extra`` command. Each command imports torch only when it runs, so that ``--help`` is quick."""

import argparse
import atexit
import contextlib
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence

from sb3_extra.cli import compare, enjoy, evaluate, plot, record, train, tune
from sb3_extra.cli.parsing import Parser
from sb3_extra.saving.secrets import find_secrets, redact
from sb3_extra.version import __version__

_COMMANDS = {
    "train": train,
    "enjoy": enjoy,
    "eval": evaluate,
    "record": record,
    "tune": tune,
    "compare": compare,
    "plot": plot,
}
_EXAMPLES = """\
examples:
  sb3-extra train --algo sdac --env Pendulum-v1
  sb3-extra enjoy logs/sdac/Pendulum-v1_1
  sb3-extra eval logs/sdac/Pendulum-v1_1 --json
  sb3-extra tune --algo sdac --env Pendulum-v1 --n-trials 50 --n-jobs 2
  sb3-extra compare --algo sdac sac --env Pendulum-v1 -n 5000
  sb3-extra plot --env Pendulum-v1 --x-axis seconds
"""


def build_parser() -> Parser:
    parser = Parser(
        prog="sb3-extra", description="Train, watch, tune, compare and plot agents the rl-zoo way.", epilog=_EXAMPLES
    )
    parser.add_argument("--version", action="version", version=f"sb3-extra {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = commands.add_parser(name, help=summary.replace("%", "%%"), description=summary, epilog=examples)
        command.usage = "%(prog)s [options]"
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 for an error, or 130 after Ctrl-C. A wrong flag exits with 2."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    # The commands add the secrets that they find in configs.
    args.words, args.secrets = list(sys.argv[1:] if argv is None else argv), {*find_secrets(vars(args)).values()}
    try:
        with _as_a_command(args):
            _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        print(f"sb3-extra {args.command}: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        print(redact(_describe(error, args), args.secrets), file=sys.stderr)
        return 1
    return 0


@contextlib.contextmanager
def _as_a_command(args: argparse.Namespace) -> Iterator[None]:
    """A warning is one line, and SIGTERM unwinds as Ctrl-C does, so that what is running gets saved."""

    def one_line(message: object, *_: object, **__: object) -> str:
        return redact(f"sb3-extra {args.command}: warning: {message}\n", args.secrets)

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, warnings, "formatwarning", warnings.formatwarning)
        warnings.formatwarning = one_line  # type: ignore[assignment]
        with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
            earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
        # The imports make a million objects that last, and passes over them would take a quarter of the start and the exit.
        undo.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        yield


def _describe(error: Exception, args: argparse.Namespace) -> str:
    if args.traceback:
        return traceback.format_exc()
    message = str(error)
    if not message or not isinstance(error, ValueError | OSError | ImportError | RuntimeError | AssertionError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{os.path.basename(place.filename)}, line {place.lineno}"
        message = f"{type(error).__name__}: {message} ({where}; see --traceback)"
    return f"sb3-extra {args.command}: error: {message}"
