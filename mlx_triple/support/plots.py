"""Line plots, drawn without a display and without touching matplotlib's global state."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
MAX_MARKED_POINTS = 40


def check_plot_path(path: str | Path) -> Path:
    """Refuse a path that `line_plot` could not write. Call it before the work that the plot shows."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"cannot write a plot to {path}: its name must end in {', '.join(FORMATS)}")
    if path.is_dir():
        raise UserError(f"cannot write a plot to {path}: it is a folder")
    return path


def line_plot(
    path: str | Path,
    series: Mapping[str, tuple[Any, Any]],
    *,
    xlabel: str,
    ylabel: str,
    title: str = "",
    logx: bool = False,
    logy: bool = False,
    xticks: Sequence[float] = (),
    styles: Mapping[str, Mapping[str, Any]] | None = None,
    bands: Mapping[str, Any] | None = None,
) -> None:
    """Draw one line for each `label: (xs, ys)`, with the matplotlib line options that `styles` has for it.

    `bands` gives a line the half-width of a band around it, at each point.
    Labels are drawn as they are: a `$` starts no formula, and a leading `_` hides no legend entry.
    """
    path = check_plot_path(path)
    # The first import announces that it is building a font cache.
    logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(8, 4.8), dpi=120, layout="constrained")
        axes = figure.subplots()
        lines = []
        for label, (xs, ys) in series.items():
            style = {"marker": "." if len(xs) <= MAX_MARKED_POINTS else "", **(styles or {}).get(label, {})}
            lines += axes.plot(xs, ys, **style)
            if bands and label in bands:
                color, reach = lines[-1].get_color(), bands[label]
                axes.fill_between(xs, ys - reach, ys + reach, color=color, alpha=0.2, linewidth=0)
        axes.set(xlabel=xlabel, ylabel=ylabel, title=_visible(title))
        axes.set(xscale="log" if logx else "linear", yscale="log" if logy else "linear")
        for axis, log in ((axes.xaxis, logx), (axes.yaxis, logy)):
            if log:
                low, high = axis.get_view_interval()
                between = (1,) if high > 1000 * low else (1, 2, 5) if high > 10 * low else range(1, 10)
                axis.set_major_locator(LogLocator(subs=between))
                # The default labels of a logarithmic axis are formulas.
                axis.set_major_formatter("{x:,.10g}")
                axis.set_minor_formatter(NullFormatter())
        if xticks:
            axes.set_xticks(xticks)
        axes.grid(alpha=0.3)
        # A long legend would cover some of the lines.
        below: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.13), "ncols": 2}
        axes.legend(lines, [_visible(label) for label in series], **(below if len(series) > 4 else {}))
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)


def _visible(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
