"""Run many seeds: `python -m tests.simulator 100000`."""

import sys
from multiprocessing import Pool

from tests.simulator.scenario import run_scenario


def fault_of(seed):
    try:
        run_scenario(seed)
    except Exception as error:
        return f"run_scenario({seed}): {error!r}"
    return None


if __name__ == "__main__":
    seeds = int(sys.argv[1])
    with Pool() as pool:
        faults = list(filter(None, pool.imap_unordered(fault_of, range(seeds), chunksize=200)))
    print(*faults[:20], f"{seeds - len(faults)} passed, {len(faults)} failed", sep="\n")
    sys.exit(bool(faults))
