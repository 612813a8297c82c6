"""From the trials' scores to what `influence.json` says."""

from pathlib import Path
from typing import Any

import numpy as np

from cpt.errors import require
from cpt.studies.subjects import Subjects
from cpt.studies.subsets import Masks, Matrix, effects, significant
from cpt.studies.trials import trial_path

FORMAT = 1
STRONGEST = 100  # pairs, and as many again of the significant ones


def estimate(subjects: Subjects, folder: Path, trials: int) -> dict[str, Any]:
    masks = np.stack([subjects.mask(trial) for trial in range(trials)])
    saved = [dict(np.load(trial_path(folder, trial))) for trial in range(trials)]
    scores = {key: np.stack([trial[key] for trial in saved]) for key in saved[0]}
    require(
        all(np.isfinite(values).all() for values in scores.values()),
        "A trial diverged, so its scores aren't finite. Lower `model.lr`, and use a new `--out`.",
    )
    found = {
        measure: _of_measure(subjects, masks, scores[f"train_{measure}"], scores[f"eval_{measure}"])
        for measure in ("accuracy", "log_likelihood")
    }
    store = subjects.store
    return {
        "format": FORMAT,
        "domain": subjects.domain.name,
        "trials": trials,
        **found["accuracy"],
        "log_likelihood": found["log_likelihood"],
        "groups": [store.group_names[group] for group in store.groups[subjects.all_documents]],
        "train_documents": subjects.all_documents.tolist(),
        "eval_documents": subjects.eval_documents.tolist(),
    }


def _of_measure(subjects: Subjects, masks: Masks, train: Matrix, evaluation: Matrix) -> dict[str, Any]:
    def for_all(values: Matrix) -> list[float | None]:
        by_place = dict(zip(subjects.places.tolist(), values.tolist(), strict=True))
        return [by_place.get(place) for place in range(len(subjects.all_documents))]

    own, (values, errors) = effects(masks, train, own=True), effects(masks, evaluation)
    sure = significant(masks, evaluation, values)
    order = np.argsort(-values, axis=None, kind="stable")
    listed = {*order[:STRONGEST], *order[sure.ravel()[order]][:STRONGEST]}
    pairs = [np.unravel_index(pair, values.shape) for pair in order[np.isin(order, list(listed))]]
    return {
        "memorization": for_all(own.values),
        "memorization_error": for_all(own.errors),
        "influence": [
            {
                "train": int(subjects.places[pair[0]]),
                "eval": int(pair[1]),
                "value": float(values[pair]),
                "error": float(errors[pair]),
                "significant": bool(sure[pair]),
            }
            for pair in pairs
        ],
        "significant_pairs": int(sure.sum()),
    }
