"""A run in three sentences: what was gained, what was lost, and which model to take."""

import math
from typing import Any

NOTHING = 0.0005  # nats, which would be shown as 0.000


def verdict(results: dict[str, Any]) -> list[str]:
    stages, trained = results["stages"], results["stages"][1:]
    losses = {
        name: [math.nan if value is None else value for value in values]
        for name, values in results["R"]["loss"].items()
    }
    if not trained:
        return ["The base model has been scored, and no domain has been trained."]
    if any(math.isnan(values[-1]) for values in losses.values()):
        return ["Training diverged.", "The last model's loss isn't finite.", _choice(losses, stages)]
    return [_gained(losses, trained), _lost(losses, trained, results["watch"]), _choice(losses, stages)]


def _gained(losses: dict[str, list[float]], trained: list[str]) -> str:
    falls = {name: losses[name][0] - losses[name][-1] for name in trained}
    mean, best = sum(falls.values()) / len(falls), max(falls, key=falls.__getitem__)
    where = trained[0] if len(trained) == 1 else f"the {len(trained)} domains"
    if mean <= 0:
        return f"Nothing was gained: the loss on {where} is {-mean:.3f} nats a token above the base model's."
    most = "" if len(trained) == 1 else f", most on {best} ({falls[best]:.3f})"
    lower = -math.expm1(-mean)
    return f"The loss on {where} fell by {mean:.3f} nats a token, which is {lower:.0%} less perplexity{most}."


def _lost(losses: dict[str, list[float]], trained: list[str], watch: list[str]) -> str:
    def worst(rises: dict[str, float], kind: str, since: str) -> str:
        name = max(rises, key=rises.__getitem__)
        if rises[name] < NOTHING:
            return f"no {kind} got worse"
        hit = f"the {kind}, {name}," if len(rises) == 1 else f"the worst-hit {kind}, {name},"
        return f"{hit} rose by {rises[name]:.3f} nats {since}"

    parts = []
    if earlier := {name: _above_best(losses[name][stage:]) for stage, name in enumerate(trained[:-1], 1)}:
        parts.append(worst(earlier, "earlier domain", "from its best"))
    if watched := {name: losses[name][-1] - losses[name][0] for name in watch}:
        parts.append(worst(watched, "watch set", "from the base model's"))
    else:
        parts.append("there is no watch set to show what was lost of the base model's knowledge")
    sentence = ", and ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _above_best(losses: list[float]) -> float:
    return losses[-1] - min(loss for loss in losses if not math.isnan(loss))


def _choice(losses: dict[str, list[float]], stages: list[str]) -> str:
    means = [sum(cells) / len(cells) for cells in zip(*losses.values(), strict=True)]
    best = min(range(len(stages)), key=lambda stage: (math.isnan(means[stage]), means[stage]))
    reason = f"the lowest mean loss over all the sets, {means[best]:.3f}"
    if best == 0:
        return f"Keep the base model: it still has {reason}."
    other, mean = ("base", means[0]) if best == len(stages) - 1 else ("last", means[-1])
    against = "" if math.isnan(mean) else f" against the {other} model's {mean:.3f}"
    return f"Take the model after {stages[best]}: it has {reason}{against}."
