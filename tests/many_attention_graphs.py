"""Try many generated attention graphs, with fresh seeds unless the first is given.

Exits with 1 if any fails, or if no block at all is rewritten.
"""

import argparse
import secrets
import sys
import traceback
from collections import Counter

from support.attention_trials import trial


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first-seed", type=int, default=secrets.randbits(32))
    arguments = parser.parse_args()
    print(f"Seeds from {arguments.first_seed}", flush=True)
    outcomes = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        try:
            outcomes.update(trial(seed).split())
        except Exception:
            outcomes["FAILED"] += 1
            print(f"Seed {seed} fails:\n{traceback.format_exc(limit=-2)}", flush=True)
    print(f"{arguments.count} graphs:", ", ".join(f"{count} {name}" for name, count in outcomes.most_common()))
    return int("FAILED" in outcomes or not outcomes.keys() & {"fused", "lengths", "unpadded"})


if __name__ == "__main__":
    sys.exit(main())
