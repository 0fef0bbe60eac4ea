"""Checks and times the GPU path: the step, the search, the engine, imported models, heads and the host.

It needs a GPU that torch can use, unless it only rehearses.
"""

import traceback
import warnings

import torch
import triton

from benchmarks import harness
from benchmarks.gpu import checkpoints, engine, host, search
from benchmarks.gpu.plan import FULL, QUICK, REHEARSAL
from espalier.search.gpu.device import device_named

PARTS = {
    "search": search.measure,
    "engine": engine.measure,
    "checkpoints": checkpoints.measure,
    "host": host.measure,
}


def main() -> None:
    flags = harness.parser(__doc__)
    flags.add_argument("--only", choices=PARTS, help="run one part")
    flags.add_argument(
        "--rehearse", action="store_true", help="make the checks in Triton's interpreter, and give no figure"
    )
    flags.allow_abbrev = False  # The package looks for --rehearse before Triton is imported.
    options = flags.parse_args()
    plan = REHEARSAL if options.rehearse else QUICK if options.quick else FULL
    try:
        torch.ones(2, device=plan.device).sum().item()
    except (AssertionError, RuntimeError) as error:  # The first is from a torch that is built without CUDA.
        cause = str(error).strip().partition("\n")[0]
        raise SystemExit(f"torch cannot use a GPU here, so only --rehearse can run: {cause}") from None
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    device = "none: a rehearsal" if plan is REHEARSAL else torch.cuda.get_device_name()
    machine = {"device": device, "torch": torch.__version__, "triton": triton.__version__}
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
    harness.report({"host": machine, "checks": checks, **sections}, ratios, options.json)
    raise SystemExit("failed" in checks.values())


if __name__ == "__main__":
    main()
