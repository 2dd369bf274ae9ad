"""An image never matches itself, nor another of its class and group."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bier_jax.errors import UserError
from bier_jax.metrics.embeddings import Embeddings
from bier_jax.metrics.retrieval import retrieval_metrics, score_queries
from bier_jax.metrics.scoring import score
from bier_jax.metrics.task import make_task
from tests.metrics.test_metrics import clustered, full_sort, take_path

VECTORS, LABELS = clustered([5] * 12, noise=2.0)
NAMES = np.array([f"photos/{row}.jpg" for row in range(60)])
SOME = np.random.default_rng(0).permutation(60)[:20]


def oracle(queries, gallery, left_out=None):
    sides = (queries.vectors, queries.labels, gallery.vectors, gallery.labels)
    return pytest.approx(full_sort(*sides, left_out), abs=1e-9)


def same(first, second):
    return np.asarray(first)[:, None] == second


@pytest.mark.parametrize(("path", "examples"), [("sorting", 60), ("counting", 60), ("device", 6)])
def test_metrics_equal_a_full_sort_without_the_kin(path, examples, monkeypatch):
    take_path(path, monkeypatch)

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        sizes=st.lists(st.integers(1, 14), min_size=2, max_size=8),
        clips=st.integers(0, 4),
        named=st.booleans(),
        seed=st.integers(0, 999),
    )
    def check(sizes, clips, named, seed):
        rng = np.random.default_rng(seed)
        vectors, labels = clustered([12, *sizes], noise=2.0, seed=seed)
        rows = np.arange(len(labels))
        groups = rng.choice([np.nan, *range(clips)], len(rows))
        groups[labels == 0] = np.nan
        paths = rows.astype(str) if named else None
        every = Embeddings(vectors, labels, paths, groups=groups)
        kin = same(rows, rows) | same(groups, groups)
        assert score(every, None) == oracle(every, every, kin)

        asked, searched = (rng.permutation(rows)[: len(rows) - 5] for _ in range(2))
        queries, gallery = every.take(asked), every.take(searched)
        assert score(queries, gallery) == oracle(queries, gallery, kin[np.ix_(asked, searched)])

    check()


def test_groups_reach_each_learner_and_each_host():
    groups = np.arange(60) % 2
    found = Embeddings(VECTORS, LABELS, group_sizes=(6, 10), groups=groups)
    expected = [
        full_sort(part, LABELS, left_out=same(groups, groups))
        for part in (VECTORS[:, :6], VECTORS[:, 6:], VECTORS)
    ]
    metrics = score(found, None, per_learner=True, ks=(2,))
    assert metrics["learner_recall@1"] == pytest.approx([m["recall@1"] for m in expected[:2]])
    shares = [score(found, None, share=(host, 2), gather=np.atleast_2d)["map"] for host in (0, 1)]
    assert sum(shares) == pytest.approx(expected[2]["map"])


def test_worked_example_with_groups():
    angles = np.radians([0, 5, 12, 25, 40])
    vectors = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    labels, groups = ["a", "a", "b", "a", "b"], ["x", "x", "x", None, "x"]
    # Row 0 skips row 1 and meets "b" first, though that is in its clip. Class "b" has one clip.
    task = make_task(Embeddings(vectors, labels, groups=groups))
    asked = np.flatnonzero(task.matches)
    ranks = zip(task.query_rows[asked], score_queries(task, asked).first_rank, strict=True)
    assert dict(ranks) == {0: 2, 1: 2, 3: 3}
    assert retrieval_metrics(vectors, labels, groups=groups)["queries_without_match"] == 2
    with pytest.raises(UserError, match=r"No query has a match.*group"):
        retrieval_metrics(vectors, labels, groups=labels)
    with pytest.raises(UserError, match="both `groups` and `gallery_groups`"):
        retrieval_metrics(vectors, labels, gallery=vectors, gallery_labels=labels, groups=groups)


def test_an_image_is_left_out_though_only_one_side_knows_its_group():
    gallery = Embeddings(VECTORS, LABELS, NAMES)
    queries = dataclasses.replace(gallery.take(SOME), groups=np.arange(20))
    assert score(queries, gallery) == oracle(queries, gallery, same(SOME, np.arange(60)))


@pytest.mark.parametrize(
    ("start", "folder"),
    [
        *(("", None), ("./", None), ("../work/", None), ("{}/work/", None), ("{}/link/", None)),
        *(("", "{}/link"), ("../", "{}/work/photos"), ("", "/moved/away")),
    ],
)
@pytest.mark.parametrize("gallery_folder", [None, "{}/work"])
def test_an_image_is_known_by_its_path_however_spelt(tmp_path, start, folder, gallery_folder):
    (tmp_path / "work" / "photos").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "work")
    for name in NAMES:
        (tmp_path / "work" / name).touch()
    if start == "../work/" and gallery_folder is None:
        start = "../"
    folder, gallery_folder = (text and text.format(tmp_path) for text in (folder, gallery_folder))
    paths = np.strings.add(start.format(tmp_path), NAMES[SOME])
    again = VECTORS[SOME] + np.random.default_rng(0).normal(0, 0.2, (20, 16))
    queries = Embeddings(again, LABELS[SOME], paths, paths_folder=folder)
    gallery = Embeddings(VECTORS, LABELS, NAMES, paths_folder=gallery_folder)
    assert score(queries, gallery) == oracle(queries, gallery, same(SOME, np.arange(60)))


def test_one_file_may_list_an_image_in_two_spellings():
    rows = np.r_[0:60, SOME]
    paths = np.r_[NAMES, np.strings.add("./other/../", NAMES[SOME])]
    twice = Embeddings(VECTORS[rows], LABELS[rows], paths)
    assert score(twice, None) == oracle(twice, twice, same(rows, rows))


def test_vectors_that_are_named_by_their_rows_do_not_find_themselves():
    gallery = Embeddings(VECTORS, LABELS, np.arange(60).astype(str))
    queries = Embeddings(VECTORS[SOME], LABELS[SOME], np.arange(20).astype(str))
    assert score(queries, gallery) == oracle(queries, gallery, same(SOME, np.arange(60)))


def test_data_sets_that_only_share_names_and_copies_under_other_names_are_matched():
    gallery = Embeddings(VECTORS, LABELS, NAMES)
    other = Embeddings(np.random.default_rng(1).normal(size=(60, 16)), LABELS, NAMES)
    copies = Embeddings(VECTORS, LABELS, np.strings.add(NAMES, ".copy"))
    for queries in (other, copies):
        assert score(queries, gallery) == oracle(queries, gallery)


@pytest.mark.parametrize("boxes", [None, np.arange(240).reshape(60, 4)])
def test_crops_of_one_file_match_but_a_row_listed_twice_does_not(boxes):
    rows = np.r_[0:60, SOME]
    found = Embeddings(VECTORS, LABELS, LABELS.astype(str), boxes=boxes)
    if boxes is None:
        assert score(found, None) == pytest.approx(full_sort(VECTORS, LABELS))
        found.paths = NAMES
    twice = found.take(rows)
    assert score(twice, None) == oracle(twice, twice, same(rows, rows))


@pytest.mark.parametrize("rows", [np.arange(60), SOME])
def test_binary_codes_that_are_rows_of_the_gallery_do_not_find_themselves(rows):
    gallery = Embeddings(np.sign(VECTORS), LABELS)
    queries = gallery.take(rows)
    assert score(queries, gallery) == oracle(queries, gallery, same(rows, np.arange(60)))


@pytest.mark.parametrize("noise", [0, 0.05, 0.2, 0.5, 1])
@pytest.mark.parametrize("gallery_size", [30, 100])
def test_codes_that_tie_by_chance_stay_matches(noise, gallery_size):
    vectors, labels = clustered([10] * 20, noise=noise)
    every = Embeddings(np.sign(vectors), labels)
    queries, gallery = every.take(slice(gallery_size, None)), every.take(slice(gallery_size))
    assert score(queries, gallery) == oracle(queries, gallery)


@pytest.mark.parametrize(
    ("of_queries", "of_gallery"),
    [
        (np.int64(2**62) + LABELS, (2**62 + LABELS).astype(np.uint64)),
        ([2**70 + int(label) for label in LABELS], [str(2**70 + int(label)) for label in LABELS]),
        ([int(label) + 2**63 - 6 for label in LABELS], LABELS.astype(np.uint64) + (2**63 - 6)),
        (LABELS.astype(float), LABELS.astype(str)),
    ],
)
def test_labels_and_groups_compare_exactly(of_queries, of_gallery):
    sides = {"embeddings": VECTORS[:30], "gallery": VECTORS[30:]}
    metrics = retrieval_metrics(labels=of_queries[:30], gallery_labels=of_gallery[30:], **sides)
    assert metrics == pytest.approx(full_sort(VECTORS[:30], LABELS[:30], VECTORS[30:], LABELS[30:]))

    classes, groups = LABELS % 2, {"groups": of_queries[:30], "gallery_groups": of_gallery[30:]}
    metrics = retrieval_metrics(labels=classes[:30], gallery_labels=classes[30:], **sides, **groups)
    kin = same(LABELS[:30], LABELS[30:])
    expected = full_sort(VECTORS[:30], classes[:30], VECTORS[30:], classes[30:], kin)
    assert metrics == pytest.approx(expected)


@pytest.mark.parametrize(("first", "second"), [([2.0**60], [2**60 + 1]), ([7], ["007"])])
def test_labels_that_only_look_alike_differ(first, second):
    with pytest.raises(UserError, match="other labels"):
        retrieval_metrics([[1, 2]], np.array(first), gallery=[[2, 3]], gallery_labels=second)
