"""Run many histories, on every core: python -m tests.simulation --histories 10000"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

# A pool process that is not forked can import no function from this module.
from tests.simulation.history import attempt, simulate, spare_the_collector


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--histories", type=int, default=1, help="how many, with consecutive seeds")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--trace", action="store_true", help="print all that happens in one")
    options = parser.parse_args()
    if options.histories == 1:
        simulate(options.seed, is_traced=options.trace)
        print("The history kept every promise.")
        return 0

    seen, passed, cpu = Counter(), 0, 0
    seeds = range(options.seed, options.seed + options.histories)
    with ProcessPoolExecutor(options.jobs, initializer=spare_the_collector) as pool:
        for troubles, problem, seconds in pool.map(attempt, seeds, chunksize=10):
            seen, passed, cpu = seen + troubles, passed + (not problem), cpu + seconds
            if problem:
                print(problem, flush=True)
    print(f"{passed} of {options.histories} histories kept every promise, in {cpu:.0f} s of CPU.")
    for what, times in seen.most_common():
        print(f"{times:>10}  {what}")
    return int(passed < options.histories)


if __name__ == "__main__":
    sys.exit(main())
