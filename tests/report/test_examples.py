import numpy as np
import pytest

from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.task import make_task
from bier_jax.report import examples
from bier_jax.report.examples import choose_examples, sample_pair_scores

LABELS = np.arange(60) % 12


@pytest.mark.parametrize("groups", [np.arange(60), np.arange(60) // 36])
def test_examples_follow_the_true_ranking(groups):
    vectors = np.random.default_rng(0).normal(size=(60, 8))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = unit @ unit.T
    cosines[(LABELS[:, None] == LABELS) & (groups[:, None] == groups)] = -np.inf
    rankings = np.argsort(-cosines)
    first_ranks = (LABELS[rankings] == LABELS[:, None]).argmax(axis=1) + 1
    chosen = choose_examples(make_task(Embeddings(vectors, LABELS, groups=groups)))

    for example in chosen.typical + chosen.worst:
        ranks = [1, 2, 3, 4, 5, max(6, first_ranks[example.row])]
        assert [result.rank for result in example.neighbours] == ranks
        for result in example.neighbours:
            assert result.row == rankings[example.row, result.rank - 1]
            assert result.score == pytest.approx(cosines[example.row, result.row], abs=1e-6)
            assert result.is_match == (LABELS[result.row] == LABELS[example.row])
    worst_of_each_class = sorted(first_ranks.reshape(5, 12).max(axis=0), reverse=True)
    assert [first_ranks[example.row] for example in chosen.worst] == worst_of_each_class[:8]


def test_a_perfect_model_has_no_failures_and_separate_scores():
    task = make_task(Embeddings(np.eye(12)[LABELS], LABELS))
    positive, negative = sample_pair_scores(task)
    assert choose_examples(task).worst == []
    assert (set(positive), set(negative)) == ({1}, {0})


def test_an_image_is_never_paired_with_itself_and_one_class_has_no_negatives():
    positive, negative = sample_pair_scores(make_task(Embeddings(np.eye(4), [7] * 4)))
    assert (set(positive), len(negative)) == ({0}, 0)


def test_a_large_test_set_is_sampled(monkeypatch):
    monkeypatch.setattr(examples, "_MAX_RANKED_PAIRS", 60 * 20)
    assert choose_examples(make_task(Embeddings(np.eye(60), LABELS))).ranked_queries == 20


def test_frames_of_one_clip_are_never_a_pair():
    clips = np.arange(12) % 4
    task = make_task(Embeddings(np.eye(4)[clips], clips // 2, groups=clips))
    assert set(sample_pair_scores(task)[0]) == {0}
