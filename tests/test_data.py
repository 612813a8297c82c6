"""Tokenizing, holding out, packing and the plan."""

import os
import random
from collections import Counter

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from references import documents_in

import cpt
from cpt.data.plan import Needs
from cpt.keyed import shuffled
from cpt.lm.pretrained import Pretrained


@pytest.fixture(scope="module")
def prepare(tmp_path_factory, model_folder):
    model = Pretrained(str(model_folder("gpt2")))

    def prepared(*texts_by_domain, lengths=None, needs=None, **settings):
        folder, domains = tmp_path_factory.mktemp("data"), []
        for number, texts in enumerate(texts_by_domain):
            path = tiny.write_jsonl(folder / f"d{number}.jsonl", [{"text": text} for text in texts])
            domains.append({"path": path, **(lengths or {})})
        data = cpt.Domains(domains, **{"seq_len": 16, **settings})
        data.needs = needs or Needs()
        data.prepare(model, show_progress=False)
        return data

    return prepared


def texts_of(topic, count, seed=0):
    return [document["text"] for document in tiny.documents(topic, count, seed)]


def encoded(text):
    return [*tiny.tokenizer().encode(text), 0]


def trained(data, name):
    text = data.corpus.training[name]
    targets = text.rows(np.arange(len(text))).targets
    return targets[targets >= 0].tolist()


def scored(data, name):
    text = data.corpus.eval_sets[name]
    return [targets.tolist() for _, targets in documents_in(text.rows(np.arange(len(text.lengths))))]


def trained_texts(data, name):
    return tiny.tokenizer().decode(trained(data, name)).split("<|endoftext|>")[:-1]


@given(st.integers(0, 999), st.integers(20, 60), st.integers(1, 40))
def test_every_token_is_trained_on_or_scored_exactly_once(prepare, seed, count, seq_len):
    texts = list(dict.fromkeys(texts_of("law", count, seed)))
    data = prepare(texts, seq_len=seq_len, eval_share=0.2)
    kept = trained_texts(data, "d0")
    held = [text for text in texts if text not in kept]
    assert held and kept == [text for text in texts if text in kept]
    windows = [
        encoded(text)[first : first + seq_len]
        for text in held
        for first in range(0, len(encoded(text)), seq_len)
    ]
    assert sorted(scored(data, "d0")) == sorted(windows)

    text, previous = data.corpus.training["d0"], 0
    for inputs, targets in documents_in(text.rows(np.arange(len(text)))):
        assert inputs.tolist() == [previous, *targets[:-1].tolist()] and 0 not in targets[:-1]
        previous = int(targets[-1])


def test_duplicates_never_land_on_both_sides(prepare):
    texts = texts_of("law", 200)
    data = prepare(
        texts + [f" {text}\n" for text in texts], texts[:100] + texts_of("code", 100), eval_share=0.1
    )
    first = Counter(text.strip() for text in trained_texts(data, "d0"))
    held = set(texts) - set(first)
    assert len(held) > 10 and all(count % 2 == 0 for count in first.values())
    assert held & set(texts[:100]) and not held & set(trained_texts(data, "d1"))
    assert set(texts[:100]) - held <= set(trained_texts(data, "d1"))


def test_the_held_out_text_is_bounded_and_ignores_the_order_of_the_documents(prepare):
    texts = texts_of("law", 3000)
    data, backward = prepare(texts, eval_tokens=500), prepare(texts[::-1], eval_tokens=500)
    assert 500 <= data.corpus.eval_sets["d0"].target_count < 600
    assert scored(data, "d0") == scored(backward, "d0")


def test_one_huge_document_is_tokenized_in_pieces_and_still_gives_held_out_text(prepare):
    book = tiny.text_of("law", random.Random(0), 60_000)
    data = prepare([book], eval_tokens=2000)
    assert data.corpus.training["d0"].store.tokens.tolist() == encoded(book)
    held = [token for window in scored(data, "d0") for token in window]
    assert 2000 <= len(held) < 2300 and Counter(held + trained(data, "d0")) == Counter(encoded(book))
    assert data.corpus.eval_sets["d0"].group_bytes.sum() == len(tiny.tokenizer().decode(held))


def test_the_cache_follows_content_not_time(tmp_path, model_folder, monkeypatch):
    model, path = Pretrained(str(model_folder("gpt2"))), tmp_path / "a.txt"

    def first_tokens(text):
        path.write_text(text * 99)
        os.utime(path, (0, 0))
        data = cpt.Domains([path], cache_dir=str(tmp_path / "cache"))
        data.prepare(model, show_progress=False)
        return tiny.tokenizer().decode(data.corpus.training["a"].store.tokens[:3].tolist())

    assert (first_tokens("123"), first_tokens("456")) == ("123", "456")
    monkeypatch.setattr(model.tokenizer, "encode", None)
    assert first_tokens("123") == "123"


@given(st.integers(1, 9), st.sampled_from([0, 0.1, 0.25, 0.5, 0.95]), st.integers(1, 3), st.booleans())
def test_each_pass_has_every_row_once_and_replay_gets_its_share(prepare, batch_size, fraction, epochs, probe):
    texts = texts_of("law", 20), texts_of("code", 20)
    data = prepare(
        *texts, lengths={"epochs": epochs}, needs=Needs(fraction, 0.02 * probe), batch_size=batch_size
    )
    stage = data.plan.stages[1]
    batches = [batch for batch in data.plan if batch.stage is stage]
    passes = np.concatenate([batch.row_numbers for batch in batches]).reshape(epochs, -1)
    unseen = sorted(set(range(len(stage.text))) - set(passes[0]))
    assert all(sorted([*numbers, *unseen]) == list(range(len(stage.text))) for numbers in passes)
    assert sorted(stage.probe().targets.tolist()) == sorted(
        stage.text.rows(np.array(unseen, int)).targets.tolist()
    )
    assert bool(unseen) == probe
    assert all(len(batch.row_numbers) + len(batch.replay_draws) == batch_size for batch in batches[:-1])
    assert abs(sum(len(batch.replay_draws) for batch in batches) - fraction * batch_size * len(batches)) < 1
    assert len(batches[-1].row_numbers) > 0 and data.plan.stages[0].replay_rows == 0


def test_tokens_counts_the_domains_own(prepare):
    data = prepare(
        texts_of("law", 50), texts_of("code", 50), lengths={"tokens": 640}, needs=Needs(0.5), batch_size=4
    )
    assert [(stage.own_rows, stage.steps) for stage in data.plan.stages] == [(40, 10), (40, 20)]


@given(st.integers(0, 2**64 - 1), st.integers(1, 500))
def test_a_shuffle_is_a_permutation_that_can_start_anywhere(key, size):
    whole = shuffled(key, np.arange(2 * size), size)
    assert sorted(whole[:size]) == sorted(whole[size:]) == list(range(size))
    assert shuffled(key, [size + size // 2], size) == whole[size + size // 2]
