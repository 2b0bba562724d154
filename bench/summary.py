"""Tables of a benchmark's results."""

import statistics
from typing import Any

Result = dict[str, Any]


def by_variant(results: list[Result]) -> dict[str, Result]:
    """Each variant's figures over all its turns."""
    merged = {}
    for variant in dict.fromkeys(one["variant"] for one in results if "error" not in one):
        turns = [one for one in results if one["variant"] == variant and "error" not in one]
        rates = [rate for one in turns for rate in one["rates"]]
        merged[variant] = {
            "tokens_per_second": statistics.median(rates),
            "spread": [min(rates), max(rates)],
        } | {
            key: min(one[key] for one in turns)
            for key in ["peak_bytes", "start_seconds", "process_seconds"]
            if all(one.get(key) for one in turns)
        }
    return merged


def compare(variants: dict[str, Result]) -> Result:
    """kiln against the best of PyTorch's variants in each figure."""
    own, peers = variants.get("kiln"), [one for name, one in variants.items() if name != "kiln"]
    if not own or not peers:
        return {}
    best = max(peers, key=lambda one: one["tokens_per_second"])
    ratios = {
        "speed": own["tokens_per_second"] / best["tokens_per_second"],
        "speed_spread": [
            own["spread"][0] / best["spread"][1],
            own["spread"][1] / best["spread"][0],
        ],
    }
    for key in ["peak_bytes", "start_seconds", "process_seconds"]:
        theirs = [one[key] for one in peers if key in one]
        if key in own and theirs:
            ratios[key] = own[key] / min(theirs)
    return ratios


def show(results: list[Result], variants: dict[str, Result], ratios: Result) -> None:
    print(f"{'':24}{'tokens/s':>12}{'peak GB':>9}{'start s':>9}{'process s':>11}")
    for name, one in variants.items():
        memory, start, whole = (
            f"{one[key] / unit:.2f}" if key in one else ""
            for key, unit in [("peak_bytes", 1e9), ("start_seconds", 1), ("process_seconds", 1)]
        )
        print(f"{name:24}{one['tokens_per_second']:12,.0f}{memory:>9}{start:>9}{whole:>11}")
    for one in results:
        if "error" in one:
            print(f"{one['variant']:24}failed: {one['error']}")
    if ratios:
        low, high = ratios["speed_spread"]
        print(f"kiln's speed is {ratios['speed']:.2f}x PyTorch's best ({low:.2f} to {high:.2f})")


def show_profile(profile: Result) -> None:
    print(f"{'kiln, by operation':26}{'ms':>10}{'share':>8}")
    for row in profile["operations"]:
        work, unit = (row["flops"], "GFLOP/s") if row["flops"] else (row["bytes"], "GB/s")
        rate = f"{work / row['seconds'] / 1e9:12,.1f} {unit}" if work else ""
        print(f"{row['name']:26}{1e3 * row['seconds']:10.2f}{row['share']:8.1%}{rate}")
    if peak := profile.get("peak_flops_per_second"):
        share = profile["flops"] / profile["operations"][-1]["seconds"] / peak
        print(f"that is {share:.0%} of this CPU's peak, {peak / 1e9:.0f} GFLOP/s")
