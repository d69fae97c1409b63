"""What the peer harnesses share: running coracle's benchmark, and printing the comparison."""

import json
import statistics
import subprocess
from collections.abc import Callable, Sequence

Figures = dict[str, float]


def coracle(binary: str, arguments: Sequence[str]) -> Figures:
    command = [binary, "bench", "--json", *arguments]
    result = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {key: value for key, value in result.items() if isinstance(value, float)}


def compare(contenders: dict[str, Callable[[], Figures]], rounds: int) -> None:
    """They take turns, so a change in the machine's load hits all alike. The first is coracle."""
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    ours = next(iter(results.values()))
    for key in ours[0]:
        print(key, flush=True)
        own = statistics.median(figures[key] for figures in ours)
        for name, runs in results.items():
            if key in runs[0]:
                values = [figures[key] for figures in runs]
                median = statistics.median(values)
                spread = f"{min(values):.1f} to {max(values):.1f}"
                print(f"  {name:<22}{median:>10.1f}  ({spread})  coracle/this {own / median:.2f}")
