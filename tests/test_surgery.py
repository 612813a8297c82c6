import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchjd.aggregation import PCGradWeighting

from cpt.optim.surgery import agem, conflict, group_tasks, pcgrad

PAIR = np.array([[-4.0, 1, 1], [6, 1, 1]])
cases = st.tuples(st.integers(0, 9999), st.integers(2, 6), st.integers(2, 9))


def gradients_of(case):
    seed, tasks, size = case
    return np.random.default_rng(seed).normal(size=(tasks, size))


def test_published_values():
    weights = pcgrad(PAIR @ PAIR.T, np.random.default_rng(0))
    assert weights == pytest.approx([2.2222, 1.5789], abs=5e-5)
    assert weights @ PAIR == pytest.approx([0.5848, 3.8012, 3.8012], abs=5e-5)
    assert agem(PAIR @ PAIR.T) @ PAIR == pytest.approx([-0.5263, 1.5789, 1.5789], abs=5e-5)
    assert conflict(PAIR @ PAIR.T) == pytest.approx(
        {"cosine": -22 / (18 * 38) ** 0.5, "share": 1, "norm_ratio": (38 / 18) ** 0.5}
    )


@given(cases)
def test_pcgrad_equals_the_algorithm_on_whole_vectors(case):
    gradients, rng, expected = gradients_of(case), np.random.default_rng(1), 0
    for task, gradient in enumerate(gradients):
        for other in rng.permutation(len(gradients)):
            if other != task and gradient @ gradients[other] < 0:
                gradient = (
                    gradient - gradient @ gradients[other] / (gradients[other] ** 2).sum() * gradients[other]
                )
        expected = expected + gradient
    assert pcgrad(gradients @ gradients.T, np.random.default_rng(1)) @ gradients == pytest.approx(expected)


@given(cases)
def test_pcgrad_equals_torchjd(case):
    class TorchOrder:
        def permutation(self, count):
            return torch.randperm(count).numpy()

    gram = gradients_of(case) @ gradients_of(case).T
    torch.manual_seed(case[0])
    expected = PCGradWeighting()(torch.from_numpy(gram)).numpy()
    torch.manual_seed(case[0])
    assert pcgrad(gram, TorchOrder()) == pytest.approx(expected)


@given(cases)
def test_without_conflict_pcgrad_is_the_sum(case):
    gradients = np.abs(gradients_of(case))
    gradients[-1] = 0
    assert pcgrad(gradients @ gradients.T, np.random.default_rng(0)).tolist() == [1] * len(gradients)
    assert agem(gradients[[0, -1]] @ gradients[[0, -1]].T).tolist() == [1, 0]
    assert conflict(gradients @ gradients.T)["share"] == 0


@given(st.integers(1, 30), st.integers(2, 6), st.integers(0, 99))
def test_many_domains_share_a_bounded_number_of_tasks(count, most, step):
    names = [f"d{number}" for number in range(count)]
    tasks = group_tasks(names, "pcgrad", most, step)
    assert len(tasks) == min(count, most) and tasks[0] == ["d0"]
    assert sorted(name for task in tasks for name in task) == sorted(names)
    assert group_tasks(names, "sum", most, step) == [names]
    assert len(group_tasks(names, "agem", most, step)) == min(count, 2)
