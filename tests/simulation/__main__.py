"""Run many histories: python -m tests.simulation --histories 10000"""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.history import simulate
from tests.simulation.model import Broken

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--histories", type=int, default=1, help="how many, with consecutive seeds")
parser.add_argument("--seed", type=int, default=0, help="the first seed")
parser.add_argument("--trace", action="store_true", help="print all that happens")
options = parser.parse_args()

seen, failed = Counter(), 0
for seed in range(options.seed, options.seed + options.histories):
    try:
        seen += simulate(seed, is_traced=options.trace)
    except (Broken, Exception) as error:
        if options.histories == 1:
            raise
        failed += 1
        print(f"Seed {seed}: {error!r}", flush=True)
passed, seconds = options.histories - failed, time.process_time()
print(f"{passed} of {options.histories} histories kept every promise, in {seconds:.0f} s of CPU.")
for what, times in seen.most_common():
    print(f"{times:>10}  {what}")
sys.exit(bool(failed))
