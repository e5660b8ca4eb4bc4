"""Results as a table, as JSON and as a chart."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

from .inputs import MODES

_FEW_VALUES = 2**22  # Below this, launches and not bytes set the time, so a share means nothing.


@dataclasses.dataclass
class Result:
    label: str
    shape: tuple[int, ...]
    values: int
    target: tuple[int, ...]
    seconds: dict[str, dict[str, float]]  # By contender, "limit" among them, and then by mode.
    kernels: dict[str, dict[str, float]]  # jaxnorm's, by mode.

    @property
    def is_large(self) -> bool:
        return self.values >= _FEW_VALUES

    def share(self, contender: str, mode: str) -> float | None:
        seconds = self.seconds.get(contender, {}).get(mode)
        return 100 * self.seconds["limit"][mode] / seconds if seconds else None

    def cell(self, contender: str) -> str:
        times = self.seconds.get(contender, {})
        if self.is_large:
            return " / ".join(
                f"{self.share(contender, mode):.0f}" for mode in MODES if mode in times
            )
        return " / ".join(
            f"{1e6 * times[mode]:.1f}" for mode in MODES if mode in times
        ) + " µs" * bool(times)


def _contenders(results: Sequence[Result]) -> list[str]:
    return [*dict.fromkeys(name for r in results for name in r.seconds if name != "limit")]


def markdown(rows: list[list[str]]) -> str:
    """The first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled)


def table(results: Sequence[Result]) -> str:
    names = _contenders(results)
    rows = [[r.label, " / ".join(map(str, r.target)), *map(r.cell, names)] for r in results]
    if len(large := [result for result in results if result.is_large]) > 1:

        def means(name: str) -> str:
            if any(name not in result.seconds for result in large):
                return ""
            shares = ([s for r in large if (s := r.share(name, mode))] for mode in MODES)
            return " / ".join(f"{statistics.geometric_mean(each):.0f}" for each in shares if each)

        rows.append(["geometric mean", "", *map(means, names)])
    rows.insert(0, ["workload", "target", *names])
    if not any(result.target for result in results):
        rows = [[label, *cells] for label, _, *cells in rows]
    return markdown(rows)


def chart(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    results = [result for result in results if result.is_large] or results
    peers = [name for name in _contenders(results) if name != "jaxnorm"]
    series = [("jaxnorm", ["jaxnorm"], "#1f6feb"), ("XLA", ["xla"], "#9aa4af")]
    if set(peers) - {"xla"}:
        series.insert(1, ("best peer", peers, "#e3a008"))
    figure = Figure(figsize=(10, 1.4 + 0.36 * len(results)), layout="constrained")
    height = 0.8 / len(series)
    panels = figure.subplots(1, 2, sharey=True)
    for panel, mode, heading in zip(panels, MODES, ("forward", "forward + backward"), strict=True):
        for index, (label, names, colour) in enumerate(series):
            shares = [max(r.share(name, mode) or 0 for name in names) for r in results]
            places = [row - 0.4 + (index + 0.5) * height for row in range(len(results))]
            panel.barh(places, shares, height, label=label, color=colour)
        panel.axvline(100, color="black", linewidth=0.8, linestyle=":")
        panel.set(title=heading, xlabel="% of the copy limit", ylim=(len(results) - 0.5, -0.5))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(results)), [result.label for result in results])
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(title)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxnorm"}):
        figure.savefig(path, metadata={"Date": None})


def write(results: Sequence[Result], setting: dict[str, str], folder: Path) -> str:
    """Writes the three files, and returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    heading = ", ".join(f"{name} {value}" for name, value in setting.items())
    legend = "Percent of the copy limit: forward / forward + backward."
    text = f"{heading}\n\n{legend}\n\n{table(results)}\n"
    (folder / "results.md").write_text(text)
    data = {"setting": setting, "results": [*map(dataclasses.asdict, results)]}
    (folder / "results.json").write_text(json.dumps(data, indent=1))
    chart(results, f"{setting['device']}, {setting['dtype']}", folder / "results.svg")
    return text
