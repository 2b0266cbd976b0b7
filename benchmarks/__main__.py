"""Time every job beside its peers: python -m benchmarks [PATTERN] [--api-only]"""

import argparse
import concurrent.futures
import multiprocessing
import re

from benchmarks import harness, learning, planning, solving

GROUPS = {"learning": learning.JOBS, "solving": solving.JOBS, "planning": planning.JOBS}
HEADER = "| Job | Compile s | Run s | Peak MiB | Command s, cold / cached | Peer s | Speed-up |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="matched against 'group job'")
    parser.add_argument("--api-only", action="store_true")
    options = parser.parse_args()
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with concurrent.futures.ProcessPoolExecutor(1, **fresh) as pool:
        for group, jobs in GROUPS.items():
            if names := [name for name in jobs if re.search(options.pattern, f"{group} {name}")]:
                print(f"\n{HEADER}\n{'|---' * 7}|")
            for name in names:
                job = pool.submit(harness.row, jobs[name], name, not options.api_only)
                print(
                    f"{name} failed: {job.exception()!r}" if job.exception() else job.result(),
                    flush=True,
                )


if __name__ == "__main__":
    main()
