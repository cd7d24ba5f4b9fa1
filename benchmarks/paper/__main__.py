"""Rerun the paper's five tables and its follow-ups. Stop it at any time; the same command continues.

python -m benchmarks.paper            # on the stand-in corpora
python -m benchmarks.paper --full     # on WikiText-2 and MiniMind, which it downloads
"""

from mlx_triple.support.plots import line_plot

from ..common import DOCS
from ..ledger import parser, run_tables
from .tables import Tables


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--full", action="store_true", help="use the full data sets")
    args = options.parse_args()
    tables = Tables(args.full)
    ledger = run_tables("paper", "paper.md", tables.all(), args)
    runs = {label: run["curve"] for label, run in tables.leak_runs(ledger).items() if run}
    if runs:
        series = {label: (range(1, len(curve) + 1), curve) for label, curve in runs.items()}
        path = (DOCS if args.publish else args.out) / "leak.png"
        line_plot(path, series, xlabel="step", ylabel="training loss, bits/byte", title="WikiText-2 bytes")


if __name__ == "__main__":
    main()
