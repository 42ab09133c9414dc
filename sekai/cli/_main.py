"""The command line's grammar, and how a failure becomes an exit status.

A command's module is imported only when it runs, so that `--help` and `list` answer without torch.
"""

import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import sekai
from sekai.cli._arguments import (
    Parser,
    UsageError,
    add_comparison_arguments,
    add_env_arguments,
    add_repeated,
    add_settings,
    import_module,
    whole,
)
from sekai.utils._checks import MAX_EPISODES, MAX_STEPS
from sekai.utils._text import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, or 1 if a check or the env fails, or 2 for a bad id or argument."""
    usual_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        args = _parser().parse_args(argv)
        for module in args.modules:
            import_module(module)
        return pkgutil.resolve_name(args.run)(args)
    except SystemExit as stop:  # --help and --version
        if not isinstance(stop.code, int):
            raise
        return stop.code
    except KeyboardInterrupt:
        return 130
    except UsageError as error:
        return _fail(str(error), 2)
    except Exception as error:
        return _fail(f"{type(error).__name__}: {error}", 1)
    finally:
        warnings.formatwarning = usual_format


def _parser() -> Parser:
    parser = Parser(prog="sekai", description="List, inspect, check and time markets, and compare policies.")
    parser.add_argument("--version", action="version", version=f"sekai {sekai.__version__}")
    imports = "import a module first, so that its envs register"
    add_repeated(parser, "-m", "--import", dest="modules", metavar="MODULE", meaning=imports)
    commands = parser.add_subparsers(dest="command", required=True)

    listing = commands.add_parser("list", help="show the registered envs, and what each is")
    listing.add_argument("--namespace", metavar="NS", help="only the ids that begin with NS/")
    listing.set_defaults(run="sekai.cli._list:list_envs")

    info = commands.add_parser("info", help="show an env's spec, spaces and parameters")
    add_env_arguments(info)
    info.set_defaults(run="sekai.cli._inspect:info")

    check = commands.add_parser("check", help="look for faults in an env")
    add_env_arguments(check)
    check.add_argument("--steps", type=whole(1, MAX_STEPS), default=500, help="steps to take (500)")
    check.add_argument("--determinism", action="store_true", help="also compare two seeded rollouts")
    check.add_argument("--strict", action="store_true", help="fail on warnings too")
    check.set_defaults(run="sekai.cli._inspect:check")

    bench = commands.add_parser("bench", help="time an env on random actions")
    add_env_arguments(bench)
    bench.add_argument("--steps", type=whole(1), default=10_000, help="calls of step() to time (10000)")
    bench.add_argument("--num-envs", type=whole(1), metavar="N", help="time a batch of N envs")
    bench.add_argument("--mode", choices=("auto", "tensor", "native", "sync", "proc"), default="auto")
    bench.add_argument("--workers", type=whole(1), metavar="W", help="processes, in proc mode")
    bench.add_argument("--device", help="such as cuda, in tensor mode")
    bench.add_argument("--compile", action="store_true", help="pass compile=True, which a GPU gains from")
    bench.add_argument("--seed", type=whole(0), default=0, metavar="S", help="of the env and actions (0)")
    bench.set_defaults(run="sekai.cli._bench:bench")

    evaluate = commands.add_parser(
        "evaluate", help="compare policies with a market's baselines on the same paths"
    )
    add_env_arguments(evaluate)
    evaluate.add_argument(
        "--episodes",
        type=whole(1, MAX_EPISODES),
        metavar="N",
        help="paths (1000; 100 for a market on the host)",
    )
    evaluate.add_argument("--seed", type=whole(0), default=0, metavar="S", help="of the paths (0)")
    evaluate.add_argument("--device", default="cpu", help="such as cuda")
    add_comparison_arguments(evaluate)
    in_a_book = evaluate.add_argument_group("in a recorded book").add_argument
    in_a_book("--profile", action="append", metavar="FILE", help="order flow for a vwap baseline; as --book")
    in_a_book(
        "--participation", type=float, metavar="RATE", help="add a baseline with this share of the volume"
    )
    in_a_book("--fills", metavar="FILE", help="save every policy's fills as CSV")
    evaluate.set_defaults(run="sekai.cli._evaluate:evaluate")

    backtest = commands.add_parser("backtest", help="compare the classic strategies on a price history")
    backtest.add_argument("--prices", required=True, metavar="FILE", help="a file or folder of prices")
    add_settings(backtest, "--read", "reading", "an option of read_prices, such as dayfirst=True")
    add_settings(backtest, "--set", "settings", "a parameter of the market, such as transaction_cost=0.0005")
    backtest.add_argument("--market", metavar="ID", help="such as Market-v0 (the one that suits the prices)")
    backtest.add_argument(
        "--window",
        type=whole(2, MAX_STEPS),
        metavar="N",
        help="rows that a strategy looks back on (250, or half of a short file; 30 for one asset)",
    )
    backtest.add_argument(
        "--rebalance-every", type=whole(1, MAX_STEPS), metavar="K", help="trade only every K rows (1)"
    )
    backtest.add_argument("--max-weight", type=float, metavar="CAP", help="cap each weight, as in 0.1")
    backtest.add_argument("--stop-loss", type=float, metavar="LOSS", help="close a position that loses this")
    backtest.add_argument(
        "--costs",
        type=float,
        nargs="+",
        metavar="RATE",
        help="report at each transaction cost, as in 0 0.001",
    )
    backtest.add_argument(
        "--trials", type=whole(1), metavar="N", help="strategies tried in all, for deflation"
    )
    add_comparison_arguments(backtest)
    backtest.set_defaults(run="sekai.cli._backtest:backtest")
    return parser


def _format_warning(message: Any, *where: Any, **more: Any) -> str:
    """Without the file and line, which would be those of the launcher."""
    return f"sekai: warning: {printable(message)}\n"


def _fail(message: str, status: int) -> int:
    print("sekai: error:", *map(printable, message.split()), file=sys.stderr)
    return status
