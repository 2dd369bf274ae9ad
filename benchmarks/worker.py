"""One side of a timed comparison, in a process and an environment of its own.

    python -m benchmarks.worker MODULE JOB OPTIONS_AS_JSON

`MODULE.JOB(**options)` sets the work up and returns a function that does it once. The worker
calls that function for each line on its standard input, a JSON list of its arguments, and answers
with a line of JSON.
"""

import importlib
import json
import os
import resource
import sys
import time


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    module, job, options = sys.argv[1:]
    work = getattr(importlib.import_module(module), job)(**json.loads(options))
    for line in sys.stdin:
        start = time.perf_counter()
        notes = work(*json.loads(line)) or {}
        seconds = time.perf_counter() - start
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        peak = max(usage.ru_maxrss for usage in usages) / 1e6
        print(json.dumps({"seconds": seconds, "peak_gb": peak, **notes}), file=answers, flush=True)


if __name__ == "__main__":
    main()
