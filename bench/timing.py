"""How steps are counted and summed up, the same for kiln and its peers."""

MODES = ["eager", "compiled", "graphed"]
REPEATS = 3
WARM_UP_STEPS = 5


def total_steps(steps: int) -> int:
    return WARM_UP_STEPS + REPEATS * steps


def repeats(steps: int) -> list[slice]:
    """The steps of each timed repeat, within the whole run."""
    return [slice(at, at + steps) for at in range(WARM_UP_STEPS, total_steps(steps), steps)]


def rates(seconds: list[float], tokens: list[int], steps: int) -> list[float]:
    """Tokens a second in each repeat, from its seconds and the real tokens of every step."""
    return [sum(tokens[part]) / time for part, time in zip(repeats(steps), seconds, strict=True)]
