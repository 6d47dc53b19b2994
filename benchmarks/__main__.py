"""Run measures, each with its trials interleaved, and print the medians as Markdown."""

import argparse
import sys
from statistics import median

from benchmarks import bursts, interfaces, running

MEASURES = {**bursts.MEASURES, **running.MEASURES, **interfaces.MEASURES}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(name, results):
    columns = dict.fromkeys(column for rounds in results.values() for column in rounds[0])
    rows = [[name, *columns]]
    for label, rounds in results.items():
        medians = {column: median(each[column] for each in rounds) for column in rounds[0]}
        rows.append([label, *(number(medians[c]) if c in medians else "" for c in columns)])
    if len(columns) > 6:
        rows = list(zip(*rows, strict=True))
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"default: all of {', '.join(MEASURES)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="trials whose labels start so")
    options = parser.parse_args()
    for unknown in set(options.measures).difference(MEASURES):
        parser.error(f"{unknown!r} is not one of {', '.join(MEASURES)}")
    for name in options.measures or MEASURES:
        trials = {k: v for k, v in MEASURES[name].items() if k.startswith(tuple(options.only))}
        results = {label: [] for label in trials}
        for _ in range(options.rounds):
            for label, trial in trials.items():
                results[label].append(figures := trial())
                shown = ", ".join(f"{number(value)} {unit}" for unit, value in figures.items())
                print(f"  {name}, {label}: {shown}", file=sys.stderr)
        print(table(name, results), end="\n\n", flush=True)


main()
