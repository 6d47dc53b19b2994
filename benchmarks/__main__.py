"""Run measures, each with its trials interleaved, and print the medians as Markdown."""

import argparse
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import (
    bursts,
    django_beat_faults,
    django_rows,
    features,
    gaps,
    interfaces,
    peers,
    publishing,
    reading,
    running,
    scale,
    workers,
)
from benchmarks.chart import PANELS, chart
from benchmarks.large_store import SIZE

MEASURES = {**bursts.MEASURES, **running.MEASURES, **interfaces.MEASURES, **features.MEASURES}
MEASURES |= {**publishing.MEASURES, **workers.MEASURES, **peers.MEASURES}
MEASURES |= {**django_beat_faults.MEASURES, **django_rows.MEASURES, **gaps.MEASURES}
MEASURES |= {**scale.SHARING, **reading.MEASURES, **scale.USING_UP}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(name, results):
    columns = dict.fromkeys(column for figures in results.values() for column in figures)
    rows = [[name, *columns]]
    for label, figures in results.items():
        rows.append([label, *(number(figures[c]) if c in figures else "" for c in columns)])
    if len(columns) > 6:
        rows = list(zip(*rows, strict=True))
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def measure(name, trials, rounds):
    results = {label: [] for label in trials}
    for _ in range(rounds):
        for label, trial in trials.items():
            began = time.time()
            results[label].append(figures := trial())
            shown = ", ".join(f"{number(value)} {unit}" for unit, value in figures.items())
            print(f"  {name}, {label} ({time.time() - began:.0f} s): {shown}", file=sys.stderr)
    return {
        label: {unit: median(figures[unit] for figures in each) for unit in each[0]}
        for label, each in results.items()
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"default: all of {', '.join(MEASURES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--entries", type=int, default=SIZE.entries, help="in a large store")
    parser.add_argument("--only", nargs="+", default=[""], help="trials whose labels start so")
    parser.add_argument("--chart", type=Path, help=f"draw {', '.join(PANELS)} into this SVG file")
    options = parser.parse_args()
    for unknown in set(options.measures).difference(MEASURES):
        parser.error(f"{unknown!r} is not one of {', '.join(MEASURES)}")
    SIZE.entries, medians = options.entries, {}
    for name in dict.fromkeys(
        [*(PANELS if options.chart else ()), *(options.measures or MEASURES)]
    ):
        trials = {k: v for k, v in MEASURES[name].items() if k.startswith(tuple(options.only))}
        medians[name] = measure(name, trials, options.rounds)
        print(table(name, medians[name]), end="\n\n", flush=True)
    if options.chart:
        options.chart.write_text(chart(medians))


main()
