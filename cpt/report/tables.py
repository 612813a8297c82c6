"""Results and plans as tables for a terminal."""

from typing import TYPE_CHECKING, Any

from tabulate import tabulate

if TYPE_CHECKING:
    from cpt.data.module import Domains

MEANINGS = {
    "gain": "nats a token that the domains' loss fell",
    "forgetting": "nats that earlier domains rose from their best",
    "drift": "nats that the watch sets rose",
    "damage": "the mean of forgetting and drift",
    "average_accuracy": "A: accuracy on the domains so far, over all stages",
    "bwt": "change in accuracy on earlier domains; below 0 is forgetting",
    "rem": "1 less the negative part of BWT",
    "bwt_plus": "the positive part of BWT",
    "fwt": "accuracy on domains before their training",
    "mica": "the worst group's accuracy",
    "wamica": "MICA over the stages, lowered by its spread",
    "lca": "mean accuracy over each domain's first steps",
}


def results_tables(results: dict[str, Any]) -> str:
    if len(results["stages"]) == 1:
        R = {measure: cells for measure, cells in results["R"].items() if measure != "tasks"}
        rows = [
            [name, count, *(R[measure][name][0] for measure in R)]
            for name, count in results["eval_tokens"].items()
        ]
        tables = [_table(rows, ["", "tokens", *(measure.replace("_", " ") for measure in R)])]
    else:
        tables = [_matrix(results, "loss"), _matrix(results, "accuracy"), _metrics(results["metrics"])]
    if "tasks" in results["R"]:
        tables.append(_matrix(results, "tasks"))
    if (exposure := results["exposure"])["mean"]:
        rows = [
            list(row)
            for row in zip(results["stages"], *map(exposure.get, ("mean", "max", "controls")), strict=True)
        ]
        tables.append(_table(rows, ["exposure, bits", "planted", "highest", "never planted"], ".2f"))
    if budget := results.get("budget"):
        words = {True: "held", False: "NOT held", None: "too small to measure"}
        rows = [[name, budget["rises"][name], words[held]] for name, held in budget["held"].items()]
        tables.append(_table(rows, [f"budget of {budget['limit']}", "largest rise", ""]))
    return "\n\n".join(tables)


def plan_table(data: "Domains") -> str:
    rows: list[list[Any]] = []
    for stage in data.plan.stages:
        text, scored = stage.text, data.corpus.eval_sets[stage.name].target_count
        passes = stage.own_rows / stage.distinct_rows
        rows.append([stage.name, text.documents, text.tokens, scored, stage.steps, passes, stage.replay_rows])
    for source in data.watch:
        watched = data.corpus.eval_sets[source.name]
        rows.append(
            [f"{source.name} (watch)", len(set(watched.documents.tolist())), None, watched.target_count]
        )
    headers = ["domain", "documents", "tokens", "scored tokens", "steps", "passes", "replayed rows"]
    total = f"{len(data.plan):,} steps of {data.batch_size} rows of {data.row_length} tokens."
    return f"{_table(rows, headers, '.2f')}\n\n{total}"


def _matrix(results: dict[str, Any], measure: str) -> str:
    columns = results["R"][measure]
    rows = [
        [stage if index == 0 else f"after {stage}", *(values[index] for values in columns.values())]
        for index, stage in enumerate(results["stages"])
    ]
    names = [f"{name} (watch)" if name in results["watch"] else name for name in columns]
    return _table(rows, [f"R: {measure}", *names])


def _metrics(metrics: dict[str, Any]) -> str:
    worst = metrics["mica_groups"][-1]
    groups = ", ".join(group or "unlabelled" for group in worst["groups"][:3]) + ", ..." * (
        len(worst["groups"]) > 3
    )
    place = f": {worst['domain']}" + f" ({groups}{', pooled' * (len(worst['groups']) > 1)})" * (
        worst["groups"] != [""]
    )
    values = {**metrics, "mica": metrics["mica"][-1]}
    rows = [[name, values[name], meaning + place * (name == "mica")] for name, meaning in MEANINGS.items()]
    return _table(rows, ["metric", "value", ""])


def _table(rows: list[list[Any]], headers: list[str], floats: str = ".4f") -> str:
    return tabulate(rows, headers, floatfmt=floats, intfmt=",", missingval="-", disable_numparse=[0])
