"""kerbsight.swarm compared with mealpy on WOG-YOLO's six functions, with equal budgets, in one process.

python3 benchmarks/swarm.py [RUNS]
"""

import subprocess
import sys
import time
import venv
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / "benchmarks/.peers/mealpy"
DIMENSIONS = 20
POPULATION = 50
ITERATIONS = 100


def compare_optimizers(run_count: int) -> None:
    import mealpy
    import numpy as np

    from kerbsight.swarm import minimize
    from kerbsight.swarm.functions import PROBLEMS

    size_options = {"epoch": ITERATIONS, "pop_size": POPULATION}
    peers: dict[str, Any] = {
        "woa": lambda: mealpy.WOA.OriginalWOA(**size_options),
        "gwo": lambda: mealpy.GWO.OriginalGWO(**size_options),
        "pso": lambda: mealpy.PSO.LDW_PSO(**size_options, c1=2.05, c2=2.05, w_min=0.4, w_max=0.8),
        "whalefoa": lambda: mealpy.FOA.WhaleFOA(**size_options),
        "ga": lambda: mealpy.GA.BaseGA(**size_options, pc=0.8, pm=0.05),
    }
    print("| Method | Speedup, scalar | Speedup, vectorized | Better on | Worse on |\n|---|---|---|---|---|")
    for method, create_peer in peers.items():
        seconds = np.zeros(3)
        better: list[str] = []
        worse: list[str] = []
        for name, (function, low, high) in PROBLEMS.items():
            bounds, values, peer_values = [(low, high)] * DIMENSIONS, [], []
            space = mealpy.FloatVar(lb=[low] * DIMENSIONS, ub=[high] * DIMENSIONS)
            problem = {"obj_func": function, "bounds": space, "minmax": "min", "log_to": None}
            for seed in range(run_count):
                timestamps = [time.perf_counter()]
                peer_values.append(create_peer().solve(problem, seed=seed).target.fitness)
                for vectorized in (False, True):
                    timestamps.append(time.perf_counter())
                    result = minimize(
                        function, bounds, method, POPULATION, ITERATIONS, seed, vectorized=vectorized
                    )
                values.append(result.fun)
                seconds += np.diff([*timestamps, time.perf_counter()])
            median, peer_median = np.median(values), np.median(peer_values)
            print(f"{method} {name}: {median:.3g} against {peer_median:.3g}", file=sys.stderr)
            if differ_significantly(values, peer_values):
                (better if median < peer_median else worse).append(name.split()[0])
        scalar_speedup, vectorized_speedup = seconds[0] / seconds[1:]
        speedups = f"{scalar_speedup:.1f} | {vectorized_speedup:.0f}"
        print(f"| `{method}` | {speedups} | {' '.join(better)} | {' '.join(worse)} |")


def differ_significantly(values: list[float], peer_values: list[float]) -> bool:
    from scipy.stats import mannwhitneyu

    return bool(mannwhitneyu(values, peer_values).pvalue < 0.01)


def main() -> None:
    if Path(sys.prefix) == ENVIRONMENT:
        sys.path.insert(0, str(ROOT / "src"))
        compare_optimizers(int(sys.argv[1]) if sys.argv[1:] else 10)
    else:
        # mealpy requires an older NumPy than the rest of kerbsight, so it has a separate environment.
        python = ENVIRONMENT / "bin/python"
        venv.create(ENVIRONMENT, symlinks=True)
        subprocess.check_call(
            [sys.executable, "-m", "pip", "--python", python, "install", "-q", "mealpy==3.*"]
        )
        sys.exit(subprocess.call([python, __file__, *sys.argv[1:]]))


if __name__ == "__main__":
    main()
