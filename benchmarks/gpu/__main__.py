"""Checks and times the GPU path: the step, the search, the engine, imported models and output heads.

With no GPU it makes the same checks at tiny sizes in Triton's interpreter, and reports no figure.
"""

import traceback
import warnings

import torch
import triton

from benchmarks import harness
from benchmarks.gpu import checkpoints, engine, search
from benchmarks.gpu.plan import FULL, QUICK, REHEARSAL
from espalier.search.gpu.device import device_named

PARTS = {"search": search.measure, "engine": engine.measure, "checkpoints": checkpoints.measure}


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--only", choices=PARTS, help="run one part")
    options = flags.parse_args()
    plan = (QUICK if options.quick else FULL) if torch.cuda.is_available() else REHEARSAL
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    device = "no GPU" if plan is REHEARSAL else torch.cuda.get_device_name()
    host = {"device": device, "torch": torch.__version__, "triton": triton.__version__}
    counts = device_named(plan.device).counts
    sections, ratios, checks = {}, {}, {}
    for name in [options.only] if options.only else PARTS:
        failed_checks = counts["failed_kernel_checks"]
        try:
            figures, gains = PARTS[name](plan)
            if counts["failed_kernel_checks"] > failed_checks:
                raise SystemExit("the fused kernel failed its start-up check")
        except (Exception, SystemExit):  # Time on a GPU host is dear, so the other parts still run.
            traceback.print_exc()
            checks[name] = "failed"
            continue
        checks[name] = "passed"
        if plan is not REHEARSAL:
            sections, ratios = sections | figures, ratios | gains
    harness.report({"host": host, "checks": checks, **sections}, ratios, options.json)
    raise SystemExit("failed" in checks.values())


if __name__ == "__main__":
    main()
