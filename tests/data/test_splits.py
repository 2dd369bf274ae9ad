import json

import numpy as np
import pytest

from bier_jax.data.records import Dataset, Role, make_records
from bier_jax.data.splits import likely_training_rows, make_splits
from bier_jax.data.survey import Survey
from bier_jax.errors import UserError

TRAIN, VALIDATION, TEST = Role.TRAIN, Role.VALIDATION, Role.TEST
QUERY, GALLERY = TEST | Role.QUERY, TEST | Role.GALLERY


def split(
    labels,
    roles=None,
    *,
    contents=None,
    groups=None,
    broken=(),
    benchmark=False,
    share=0.2,
    **which,
):
    """Splits images named by their index. Equal `contents` stand for identical files."""
    count = len(labels)
    records = make_records(
        [f"{index}.jpg" for index in range(count)], list(labels), roles=roles, groups=groups
    )
    digests = np.ones((count, 4), np.uint32)
    digests[:, 0] = range(count) if contents is None else contents
    survey = Survey({index: f"{index}.jpg is bad." for index in broken}, digests.view(np.uint8), "")
    dataset = Dataset(records, (1,), {"benchmark": benchmark})
    return make_splits(dataset, survey, validation_share=share, **{"seed": 0, **which})


def parts(splits):
    return splits.train, splits.validation.queries, splits.tests["test"][0].queries


def test_many_classes_are_split_by_class():
    labels = np.repeat(range(40), 3)
    splits = split(labels)
    assert [len(set(labels[part])) for part in parts(splits)] == [24, 6, 10]
    assert sorted(np.concatenate(parts(splits))) == splits.everything.tolist() == list(range(120))
    assert json.loads(json.dumps(splits.notes))["split"] == "by class"


@pytest.mark.parametrize("classes", [5, 40])
def test_the_seed_moves_validation_but_not_test(classes):
    first, again, other = (parts(split(np.repeat(range(classes), 12), seed=s)) for s in (0, 0, 1))
    assert first[1].tolist() == again[1].tolist() != other[1].tolist()
    assert first[2].tolist() == other[2].tolist()


@pytest.mark.parametrize(("seed", "held"), [(0, [9, 10, 11]), (1, [6, 7, 8]), (3, [1, 2, 11])])
def test_adjacent_classes_are_counted_back_from_the_last_number(seed, held):
    numbers = np.repeat(range(1, 14), 2)
    roles = np.where(numbers < 12, TRAIN, TEST)
    splits = split([f"car {n}" for n in numbers], roles, share=0.3, seed=seed, adjacent=True)
    assert np.unique(numbers[splits.validation.queries]).tolist() == held


@pytest.mark.parametrize("classes", [5, 40])
def test_the_training_part_of_sound_images_is_known_without_reading_them(classes):
    labels = np.repeat(range(classes), 12)
    records = make_records([f"{index}.jpg" for index in range(len(labels))], labels)
    likely = likely_training_rows(records, validation_share=0.2, seed=0)
    assert likely.tolist() == split(labels).train.tolist()


def test_few_classes_are_split_by_image_and_say_so():
    labels = np.repeat(range(19), 20)
    splits = split(labels)
    assert [set(np.bincount(labels[part])) for part in parts(splits)] == [{12}, {3}, {5}]
    assert splits.notes["split"] == "by image"
    assert "Only 19 classes" in splits.notes["split_reason"]
    assert split(np.repeat(range(20), 2)).notes["split"] == "by class"


def test_classes_of_one_image_are_never_held_out():
    splits = split([*np.repeat(range(20), 2), *range(100, 200)])
    assert set(range(40, 140)) <= set(splits.train.tolist())


def test_identical_files_stay_together_in_an_image_split():
    contents = np.arange(120) // 2
    contents[-10:] = contents[:10]  # These also cross classes.
    train, validation, test = (
        set(contents[part]) for part in parts(split(np.repeat(range(3), 40), contents=contents))
    )
    assert not (train & validation or train & test or validation & test)


def test_a_classs_group_stays_together_and_with_its_identical_files():
    labels, clips = np.repeat(range(3), 48), np.arange(144) // 3
    contents = np.arange(144)
    contents[3::6] = contents[2::6]  # Each even clip ends on the frame that starts the next.
    # Every class uses the same names for its clips.
    found = parts(split(labels, groups=clips % 16, contents=contents))
    train, validation, test = (set(clips[part] // 2) for part in found)
    assert not (train & validation or train & test or validation & test)
    assert [np.bincount(labels[part]).tolist() for part in found] == [[24] * 3, [12] * 3, [12] * 3]


def test_classes_of_one_group_are_never_held_out():
    groups = [*"ab" * 20, *"c" * 200]
    splits = split(np.repeat(range(120), 2), groups=groups)
    assert set(range(40, 240)) <= set(splits.train.tolist())


def test_groups_that_leave_nothing_to_find_are_refused():
    with pytest.raises(UserError, match="one group count as one"):
        split("aaaabbbb", groups=list("xxyyxxyy"))
    for scored in ([TEST] * 4, [QUERY, GALLERY] * 2):
        with pytest.raises(UserError, match="outside its own group"):
            split("aabbccdd", [TRAIN] * 4 + scored, groups=list("xxxxxxxx"))
        assert split("aabbccdd", [TRAIN] * 4 + scored, groups=[*"xxxxxx", "", ""]).tests


def test_a_group_that_the_datas_own_split_divides_is_counted():
    notes = split("aabbaabb", [TRAIN] * 4 + [TEST] * 4, groups=list("xxyyxyzw")).notes
    assert "puts 1 scored" in notes["groups_across_parts"]


def test_no_validation_is_held_out_at_share_zero_or_from_too_little():
    splits = split(np.repeat(range(40), 3), share=0)
    assert (splits.validation, len(splits.train)) == (None, 90)
    splits = split("aaaabbbb")
    assert (splits.validation, len(splits.train)) == (None, 4)
    assert "no_validation" in splits.notes


@pytest.mark.parametrize("labels", ["aaabbb", "aaaaaaaa", "abcdefghijklmnopqrstuvwxyz"])
def test_too_little_data_is_refused(labels):
    with pytest.raises(UserError, match="at least 2 classes of 4"):
        split(labels)


def test_the_datas_own_validation_is_kept():
    splits = split("aabbccddeeff", [TRAIN] * 4 + [VALIDATION] * 4 + [TEST] * 4)
    assert np.array(parts(splits)).tolist() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_validation_is_the_test_where_the_data_names_none():
    scored = [VALIDATION | Role.QUERY, VALIDATION | Role.GALLERY] * 2
    (task,) = split("aabbccdd", [TRAIN] * 4 + scored).tests["test"]
    assert (task.queries.tolist(), task.gallery.tolist()) == ([4, 6], [5, 7])


def test_images_that_are_both_query_and_gallery_never_find_themselves():
    both = QUERY | GALLERY
    (task,) = split("aabbccdde", [TRAIN] * 4 + [both] * 4 + [GALLERY]).tests["test"]
    assert (task.queries.tolist(), task.gallery) == ([4, 5, 6, 7, 8], None)
    with pytest.raises(UserError, match="either query or gallery"):
        split("aabbccdd", [TRAIN] * 4 + [both, both, QUERY, GALLERY])


def test_a_test_part_with_nothing_to_find_is_refused_before_training():
    with pytest.raises(UserError, match="No test query"):
        split("aabbccdd", [TRAIN] * 4 + [QUERY, QUERY, GALLERY, GALLERY])


def test_broken_images_are_skipped_and_named_but_not_in_a_benchmarks_test_set():
    labels, roles = "aaabbbcccddd", [TRAIN] * 6 + [TEST] * 6
    splits = split(labels, roles, broken=[1, 7])
    assert splits.everything.tolist() == [0, 2, 3, 4, 5, 6, 8, 9, 10, 11]
    assert splits.notes["broken_images"] == ["1.jpg", "7.jpg"]
    assert split(labels, roles, broken=[1], benchmark=True).train.tolist() == [0, 2, 3, 4, 5]
    with pytest.raises(UserError, match=r"7\.jpg is bad"):
        split(labels, roles, broken=[1, 7], benchmark=True)


def test_identical_files_are_reported_by_kind():
    roles = [TRAIN] * 5 + [QUERY, GALLERY, GALLERY, GALLERY, QUERY, GALLERY]
    contents = [0, 0, 1, 1, 2, 3, 3, 4, 4, 2, 5]
    report = split("aaabdccccdd", roles, contents=contents).notes["identical_files"]
    assert report.pop("groups") == 5
    assert {kind: found["examples"] for kind, found in report.items()} == {
        "within_a_training_class": [["0.jpg", "1.jpg"]],
        "under_two_labels": [["2.jpg", "3.jpg"]],
        "across_training_and_scored": [["4.jpg", "9.jpg"]],
        "across_query_and_gallery": [["5.jpg", "6.jpg"]],
        "within_a_scored_class": [["7.jpg", "8.jpg"]],
    }


def test_vehicleid_has_two_protocols_for_each_list():
    small, large = TEST | Role.SMALL | Role.LARGE, TEST | Role.LARGE
    labels = np.array(list("aabbcccdddeee"))
    tests = split(labels, [TRAIN] * 4 + [small] * 6 + [large] * 3).tests
    kinds = ("all_others", "one_per_class")
    assert list(tests) == [f"{size}_{kind}" for size in ("small", "large") for kind in kinds]
    assert tests["small_all_others"][0].queries.tolist() == list(range(4, 10))
    draws = tests["large_one_per_class"]
    for draw in draws:
        assert labels[draw.gallery].tolist() == ["c", "d", "e"]
        assert sorted([*draw.queries, *draw.gallery]) == list(range(4, 13))
    assert len(draws) == 10 and len({tuple(draw.gallery) for draw in draws}) > 1
