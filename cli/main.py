"""The entry point. All else is imported late, so that Ctrl-C is clean from the start and --help is quick."""

import sys

# Each is a module of `commands`, with a `register(app)`.
COMMANDS = (
    "train",
    "generate",
    "chat",
    "eval",
    "inspect",
    "profile",
    "compare",
    "recall",
    "serve",
    "export",
    "info",
    "plot",
    "doctor",
    "tokenizer",
    "trie",
)
WATCHDOG_ADVICE = (
    "macOS stopped GPU work that held up the display. Use a smaller --batch-size or --seq-len, let the "
    "display sleep, or set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1. A training run goes on with --resume."
)


def main(args: list[str] | None = None) -> None:
    try:
        _run(sys.argv[1:] if args is None else args)
    except (KeyboardInterrupt, Exception) as error:
        # An interrupted import may raise anything, with the interruption as its cause.
        cause: BaseException | None = error
        while cause and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__cause__ or cause.__context__
        if not cause:
            raise
        sys.exit(130)


def _run(args: list[str]) -> None:
    from mlx_triple.errors import UserError

    from .app import make_app
    from .common import console

    try:
        make_app(COMMANDS)(args, prog_name="mlx-triple")
    except (UserError, OSError) as error:
        console.print(f"error: {error}")
        sys.exit(1)
    except RuntimeError as error:
        if "Impacting Interactivity" not in str(error):
            raise
        console.print(f"error: {error}\n{WATCHDOG_ADVICE}")
        sys.exit(1)
