"""Draw the README's table of speed and memory as docs/comparison.svg.

python examples/benchmarks/chart.py [--output FILE]
"""

import argparse
import pathlib
import re

import matplotlib
from matplotlib.figure import Figure

ROOT = pathlib.Path(__file__).parents[2]
ROW = re.compile(r"^\| (.+) \| (.+) \| ([\d.]+)x \| (?:(\d+) / (\d+)|-) \|$", re.MULTILINE)
OURS, PEER = "#2166ac", "#bababa"


def draw(rows):
    figure = Figure(figsize=(9, 0.8 + 0.42 * len(rows)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    for place, (_, _, speed_up, ours, theirs) in enumerate(rows):
        add_bar(time, place, 1 / float(speed_up))
        if ours:
            add_bar(memory, place, int(ours) / int(theirs))
    time.set_yticks(
        range(len(rows)), [f"{task}\nvs {peer}".replace("`", "") for task, peer, *_ in rows]
    )
    time.invert_yaxis()
    for axes, title in ((time, "Time"), (memory, "Peak memory")):
        axes.set(xticks=[], xlim=(0, 1))
        axes.set_title(f"{title}, as a share of the peer's (grey)", loc="left", fontsize=10)
        axes.tick_params(left=False, labelsize=8)
        axes.spines[:].set_visible(False)
    return figure


def add_bar(axes, place, share):
    axes.barh(place, 1, height=0.6, color=PEER)
    axes.bar_label(axes.barh(place, share, height=0.6, color=OURS), [f"{share:.0%}"], padding=3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default=ROOT / "docs" / "comparison.svg")
    chart = draw(ROW.findall((ROOT / "README.md").read_text("utf-8")))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        chart.savefig(parser.parse_args().output, metadata={"Date": None})
