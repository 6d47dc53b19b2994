"""Run many histories: python -m tests.simulation --histories 10000"""

import argparse
import time
from collections import Counter

from tests.simulation.world import simulate

parser = argparse.ArgumentParser(prog="python -m tests.simulation")
parser.add_argument("--histories", type=int, default=1, help="how many, with consecutive seeds")
parser.add_argument("--seed", type=int, default=0, help="the first seed")
options = parser.parse_args()

seen = Counter()
for seed in range(options.seed, options.seed + options.histories):
    seen += simulate(seed)
print(f"{options.histories} histories kept every promise, in {time.process_time():.0f} s of CPU.")
for what, times in seen.most_common():
    print(f"{times:>10}  {what}")
