import csv
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from bier_jax.audit.findings import as_csv, examine
from bier_jax.data.records import make_records
from bier_jax.data.vectors import Vectors


def scene(seed):
    """A coarse layout that all scenes share, under detail of its own."""
    layout = np.random.default_rng(0).integers(40, 160, (5, 5, 3), dtype=np.uint8)
    detail = np.random.default_rng(seed).integers(0, 60, (30, 30), dtype=np.uint8)
    layout, detail = (np.asarray(Image.fromarray(x).resize((160, 120))) for x in (layout, detail))
    return Image.fromarray(layout + detail[..., None])


def corner(length):
    image = Image.new("L", (105, 105), 255)
    ImageDraw.Draw(image).line([(30, 30 + length), (30, 30), (80, 30)], width=3)
    return image


def examine_images(folder, images, parts=None, **columns):
    """The features are all the same, so that the pixels alone decide."""
    paths = [str(folder / f"{number}.jpg") for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, quality=70)
    records = make_records(paths, **{"labels": ["a"] * len(paths)} | columns)
    return examine(records, np.ones((len(paths), 4)), parts or ["train"] * len(paths))


def examine_vectors(vectors, labels, *, paths=None, folder=None, groups=None):
    vectors = np.asarray(vectors, np.float32)
    paths = np.arange(len(vectors)) if paths is None else paths
    records = make_records(paths, labels, groups=groups, archive=Vectors(vectors, "", folder))
    findings = examine(records, vectors, np.full(len(vectors), "train"))
    assert json.loads(json.dumps(findings, allow_nan=False)) == findings
    return findings


def clusters(classes=6, each=12, noise=0.5):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(classes), each)
    centres = random.normal(size=(classes, 32))
    return centres[labels] + noise * random.normal(size=(len(labels), 32)), labels


def number(findings, place):
    return int(findings["photos"][place]["path"].split("/")[-1].removesuffix(".jpg"))


def pairs(findings):
    return [
        (number(findings, entry["other"]), number(findings, entry["photo"]))
        for entry in findings["duplicates"]
    ]


def doubted(findings):
    """Each suspect, and the label of the class that it looks like."""
    return {
        number(findings, entry["photo"]): findings["photos"][entry["looks_like"][0]]["label"]
        for entry in findings["mislabelled"]
    }


EDITS = {
    "resized": lambda image: image.resize((70, 52)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "cropped": lambda image: image.crop((16, 0, 160, 108)),
    "all": lambda image: EDITS["brightened"](EDITS["resized"](image.crop((8, 9, 150, 117)))),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("order", [1, -1])
def test_an_edited_copy_is_listed_and_a_look_alike_is_not(tmp_path, edit, order):
    images = [scene(1), scene(2), EDITS[edit](scene(1))][::order]
    assert pairs(examine_images(tmp_path, images)) == [(0, 2)]


def test_a_copy_is_found_where_the_features_miss_it(tmp_path):
    random = np.random.default_rng(0)
    others = [Image.fromarray(random.integers(256, size=(6, 6, 3), dtype="u1")) for _ in range(8)]
    images = [*others, scene(1), EDITS["all"](scene(1))]
    assert pairs(examine_images(tmp_path, images)) == [(8, 9)]


def test_one_design_in_another_colour_is_no_copy(tmp_path):
    grey = np.asarray(scene(1).convert("L"))[..., None]
    images = [Image.fromarray(grey + np.uint8(tint)) for tint in ([50, 0, 0], [0, 0, 50])]
    assert pairs(examine_images(tmp_path, images)) == []


def test_plain_drawings_and_blank_images_must_match_closely(tmp_path):
    blanks = [Image.new("L", (20, 20), shade) for shade in (0, 255)]
    images = [corner(50), corner(30), corner(50).resize((80, 80)), *blanks]
    assert pairs(examine_images(tmp_path, images)) == [(0, 2)]


def test_copies_across_the_split_come_first_and_a_set_is_linked_once(tmp_path):
    images = [scene(1), scene(1), scene(1), scene(2), EDITS["resized"](scene(2))]
    found = examine_images(tmp_path, images, ["train"] * 4 + ["test"], labels=list("aabaa"))
    assert pairs(found) == [(3, 4), (0, 2), (0, 1)]
    flags = [[e["across_split"], e["two_labels"], e["identical"]] for e in found["duplicates"]]
    assert flags == [[True, False, False], [False, True, True], [False, False, True]]


def test_declared_copies_are_listed_only_outside_their_class_and_group(tmp_path):
    found = examine_images(tmp_path, [scene(1)] * 4, labels=list("aaab"), groups=list("xxyx"))
    assert sorted(pairs(found)) == [(0, 2), (0, 3)]


def test_only_the_box_is_compared(tmp_path):
    both = Image.fromarray(np.hstack([scene(1), scene(2)]))
    boxes = [[0, 0, 160, 120], [160, 0, 320, 120], [np.nan] * 4]
    found = examine_images(tmp_path, [both, both, scene(2)], boxes=boxes)
    assert pairs(found) == [(1, 2)]
    assert [photo["box"] for photo in found["photos"]] == [[160, 0, 320, 120], None]


def test_files_that_have_gone_are_not_copies_of_each_other(tmp_path):
    records = make_records([str(tmp_path / name) for name in "ab"], ["a", "a"])
    assert examine(records, np.ones((2, 4)), ["train"] * 2)["duplicates"] == []


def test_vectors_are_copies_if_they_are_far_closer_than_usual():
    vectors, labels = clusters()
    vectors[1], vectors[20] = vectors[0], vectors[13] + 0.01
    assert pairs(examine_vectors(vectors, labels)) == [(0, 1), (13, 20)]


def test_wrong_labels_are_listed_with_the_right_class_and_nothing_else_is():
    vectors, labels = clusters()
    assert doubted(examine_vectors(vectors, labels)) == {}
    labels[[3, 40]] = 5, 1
    found = examine_vectors(vectors, labels)
    assert doubted(found) == {3: "0", 40: "3"}
    assert found == examine_vectors(vectors, labels)


def test_many_wrong_labels_do_not_hide_each_other():
    vectors, labels = clusters(classes=10, each=20)
    rows = np.arange(0, 200, 5)
    labels[rows] = (labels[rows] + 1 + np.arange(40) % 9) % 10
    assert doubted(examine_vectors(vectors, labels)) == {row: str(row // 20) for row in rows}


@pytest.mark.parametrize("declared", [False, True])
def test_copies_do_not_vouch_for_each_others_label(declared):
    vectors, labels = clusters(classes=12, each=20)
    groups = np.full(len(labels), "")
    if declared:
        groups[:5] = "x"
    else:
        vectors[:5] = vectors[0]
    labels[:5] = labels[-4:] = 12  # They outnumber the class's own four.
    vectors[-4:] += 2
    found = doubted(examine_vectors(vectors, labels, groups=groups))
    assert {row: found.get(row) for row in range(5)} == dict.fromkeys(range(5), "0")


@pytest.mark.parametrize("classes", [2, 10])
def test_weak_features_accuse_nobody(classes):
    found = examine_vectors(*clusters(classes, each=30, noise=30))
    assert found["mislabelled"] == []
    assert "does not stand out" in found["not_judged"]


def test_classes_that_are_one_thing_are_confused_and_not_mislabelled():
    vectors, labels = clusters()
    labels[:12:2] = 9
    found = examine_vectors(vectors, labels)
    (entry,) = found["confusions"]
    for places in zip(entry["mistaken"], entry["taken_for"], strict=True):
        assert {found["photos"][place]["label"] for place in places} == {"0", "9"}
    assert (entry["images"], doubted(found)) == (12, {})


@pytest.mark.parametrize("labels", ["a", "aaaaa", "abcde", "aabbc"])
@pytest.mark.parametrize("scale", [0, 1])
def test_too_little_data_is_not_judged(labels, scale):
    found = examine_vectors(scale * np.eye(len(labels)), list(labels))
    assert (found["judged"], found["mislabelled"], found["confusions"]) == (0, [], [])
    assert "needs two classes" in found["not_judged"]
    assert len(found["duplicates"]) == (0 if scale else len(labels) - 1)


def test_the_table_has_every_suspect_and_keeps_names_as_text():
    vectors, labels = clusters()
    vectors[1], labels[40] = vectors[0], 1
    names = np.array(["=1+1", ' @a,"b"\n', "c", "é", "e", "f"])[labels]
    paths = [f"\udcff{row}.jpg" for row in range(len(labels))]
    encoded = as_csv(examine_vectors(vectors, names, paths=paths, folder="/data")).encode()
    assert encoded.startswith(b"\xef\xbb\xbf")
    copy, wrong = csv.DictReader(io.StringIO(encoded.decode("utf-8-sig")))
    assert (copy["finding"], copy["label"], copy["part"]) == ("identical", "'=1+1", "train")
    assert (copy["path"], copy["other_path"]) == ("/data/\\udcff1.jpg", "/data/\\udcff0.jpg")
    assert (wrong["label"], wrong["other_label"]) == ('\' @a,"b"\n', "é")
