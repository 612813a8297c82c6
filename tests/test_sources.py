"""Data sets and mixes."""

import json
from collections import Counter
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import tiny
from huggingface_hub import HfApi
from hypothesis import given
from hypothesis import strategies as st

import cpt
from cpt.data.order import RowOrder
from cpt.lm.pretrained import Pretrained

LAW, CODE = tiny.documents("law", 120), tiny.documents("code", 30)


def texts(finished):
    assert finished.code == 0, finished.err
    return [json.loads(line)["text"] for line in finished.out.splitlines()]


@pytest.fixture
def repository(project):
    """A data set as the hub keeps it, with two subsets."""
    folder = project.folder / "repository"
    files = {"en": {"train": LAW, "test": CODE}, "de": {"all": CODE[:3]}}
    configs = []
    for subset, splits in files.items():
        for split, records in splits.items():
            datasets.Dataset.from_list(records).to_parquet(folder / subset / f"{split}.parquet")
        paths = [
            {"split": split.replace("all", "only"), "path": f"{subset}/{split}.parquet"} for split in splits
        ]
        configs.append({"config_name": subset, "data_files": paths})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return folder


def test_subsets_and_splits(project, repository):
    assert texts(project.cpt("read", repository, "--subset=en")) == [record["text"] for record in LAW]
    assert len(texts(project.cpt("read", repository, "--subset=en", "--split=test"))) == 30
    assert len(texts(project.cpt("read", repository, "--subset=de"))) == 3
    assert len(texts(project.cpt("read", repository, "--subset=en", "--max_documents=7"))) == 7
    project.cpt("read", repository, "--subset=en", "--split=dev").refuses("'dev'", "train, test")
    project.cpt("read", repository, "--subset=fr").refuses("fr", "en")
    (repository / "en/train.parquet").write_bytes(b"PAR1")
    project.cpt("read", repository, "--subset=en").refuses("repository", "can't be read")


def test_a_saved_data_set_trains_as_its_file_does(project):
    parts = {"train": datasets.Dataset.from_list(LAW), "test": datasets.Dataset.from_list(CODE)}
    datasets.DatasetDict(parts).save_to_disk(project.folder / "saved")
    parts["test"].save_to_disk(project.folder / "single")
    tiny.write_jsonl(project.folder / "test.jsonl", CODE)
    assert texts(project.cpt("read", "single")) == texts(project.cpt("read", "test.jsonl"))
    project.fit("file", data__domains=[{"path": "law.jsonl", "eval_path": "test.jsonl", "epochs": 0.2}])
    project.fit(data__domains=[{"path": "saved", "name": "law", "eval_split": "test", "epochs": 0.2}])
    project.assert_identical("file", "run")


def test_the_hub_is_asked_only_for_a_data_sets_name_and_pinned_to_a_commit(project, repository, monkeypatch):
    asked, load = [], datasets.load_dataset

    def info(_self, name, revision, **_):
        asked.append((name, revision))
        if name != "someone/texts":
            raise OSError("404")
        return SimpleNamespace(sha="a" * 40)

    def loading(path, subset, revision, streaming):
        assert (path, revision, streaming) == ("someone/texts", "a" * 40, True)
        return load(str(repository), subset, streaming=True)

    monkeypatch.setattr(HfApi, "dataset_info", info)
    monkeypatch.setattr(datasets, "load_dataset", loading)
    (project.folder / "data").mkdir()
    for mistyped in ("private", "data/private", "gone/private.jsonl", "a/b/c"):
        project.cpt("read", mistyped).refuses("no such file")
    assert len(texts(project.cpt("read", "someone/texts", "--subset=en", "--revision=v2"))) == 120
    assert asked == [("someone/texts", "v2")]
    project.cpt("read", "someone/else").refuses("someone/else", "hub", "404")


def test_a_large_data_set_is_read_only_as_far_as_needed(project):
    folder = project.folder / "large"
    folder.mkdir()
    rows = [{"text": f"{number} " + LAW[number % 120]["text"] * 9} for number in range(9000)]
    datasets.Dataset.from_list(rows).to_parquet(folder / "train-00000-of-00002.parquet")
    (folder / "train-00001-of-00002.parquet").write_text("never reached")
    data = cpt.Domains([{"path": folder, "split": "train", "steps": 50}], seq_len=16, batch_size=8)
    data.prepare(Pretrained(project.config["model"]["name"]), show_progress=False)
    (stage,) = data.plan.stages
    assert stage.own_rows <= stage.distinct_rows < 2 * stage.own_rows


@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.1, 9)), min_size=1, max_size=4), st.integers(0, 9))
def test_a_mix_follows_its_weights_and_repeats_no_row_early(parts, probe):
    sizes, weights = zip(*parts, strict=True)
    order = RowOrder(np.cumsum(sizes).tolist(), weights, probe, 1, 2)
    numbers = order.at(np.arange(300))
    assert np.array_equal(order.at(np.arange(100, 107)), numbers[100:107])
    assert not set(order.probe()) & set(numbers)
    owners = np.searchsorted(np.cumsum(sizes), numbers, "right")
    for part, weight in enumerate(weights):
        own = numbers[owners == part]
        assert abs(len(own) - 300 * weight / sum(weights)) <= len(parts)
        distinct = min(len(own), sizes[part] - order.parts[part].probe)
        assert len(set(own[:distinct])) == distinct


def test_a_mixed_domain(project):
    mix = [{"path": "law.jsonl", "weight": 3}, "code.jsonl"]
    data = cpt.Domains(
        [{"mix": [{**mix[0], "path": project.folder / "law.jsonl"}, project.folder / mix[1]]}], seq_len=16
    )
    data.prepare(Pretrained(project.config["model"]["name"]), show_progress=False)
    (stage,) = data.plan.stages
    sources = Counter(group.split("/")[0] for group in stage.text.groups(stage.order.at(np.arange(400))))
    assert sources["law"] == pytest.approx(300, abs=3) and sources["code"] == pytest.approx(100, abs=3)

    results = project.fit(data__domains=[{"mix": mix, "steps": 5}])
    assert {"law/common", "code/common"} <= set(results["groups"]["law+code"])
    project.attempt(data__domains=[{"mix": ["law.jsonl", mix[1]], "steps": 5}]).refuses("weights")
