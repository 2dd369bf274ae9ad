"""The labels and parts that a tree of folders gives. Listing opens no file named as an image."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bier_jax.data.records import Role
from bier_jax.data.sources import list_images, read_dataset
from bier_jax.errors import UserError

NONE, TRAIN, VALIDATION, TEST = Role.NONE, Role.TRAIN, Role.VALIDATION, Role.TEST
QUERY, GALLERY = TEST | Role.QUERY, TEST | Role.GALLERY


def plant(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def found(records, root):
    names = [Path(path).relative_to(root).as_posix() for path in records.paths]
    assert len(set(names)) == len(names)
    meanings = zip(records.labels.tolist(), records.roles.tolist(), strict=True)
    return dict(zip(names, meanings, strict=True))


def shell_glob(root, pattern):
    paths = (path.relative_to(root) for path in sorted(root.glob(pattern)))
    return [str(root / path) for path in paths if not any(at[0] == "." for at in path.parts)]


@st.composite
def trees(draw):
    """Images with their labels and roles, images that belong to no class, and other files."""
    kinds = ["car", "plane", "train", "train_station", "test tube", "art gallery", "café"]
    tops = draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=4, unique=True))
    below = draw(st.sampled_from([[""], ["/2010", "/2011"], ["/a/x", "/a/y", "/b"]]))
    if below != [""]:
        tops.append("boat")  # Or else `train` and `test tube`, with the same subfolders, are parts.
    classes = [top + rest for top in tops for rest in below]
    parts = draw(
        st.sampled_from(
            [
                {"": NONE},
                {"train": TRAIN, "test": TEST},
                {"training": TRAIN, "val": VALIDATION, "testing": TEST},
                {"train": TRAIN, "query": QUERY, "gallery": GALLERY},
            ]
        )
    )
    style = draw(
        st.sampled_from(["{}", "seg_{}", "{}_images", "{} Set", "bounding_box_{}", "{}17"])
    )
    case = draw(st.sampled_from([str, str.upper, str.title]))
    wrapper = draw(st.sampled_from(["", "download/", "download/images/"]))
    planted = {}
    for word, role in parts.items():
        part, spell = "", str
        if word:
            part = case(style.format(word)) + "/"
            part += draw(st.sampled_from(["", part, "images/"]))
        if role & ~TRAIN:
            spell = draw(st.sampled_from([str, str.upper, lambda name: name.replace("é", "e")]))
        for label in classes:
            for shot in range(3):
                planted[f"{wrapper}{part}{spell(label)}/{shot}.jpg"] = label, role
    strays = ["cover.png", f"{wrapper}cover.png"]
    if "" not in parts:
        strays += [f"{wrapper}unsorted/1.png", f"{wrapper}old/{classes[0]}/1.png"]
    if below != [""]:
        strays.append(next(iter(planted)).replace(f"{below[0]}/0.jpg", "/logo.png"))
    folder = os.path.dirname(next(iter(planted)))
    litter = ["README.txt", "classes.csv", "__MACOSX/car/1.jpg", ".trash/1.jpg", "LICENSE"]
    litter += [f"{folder}/{name}" for name in ("Thumbs.db", "._0.jpg", "@eaDir/0.jpg", "0.txt")]
    return (
        planted,
        draw(st.sets(st.sampled_from(strays), max_size=1)),
        draw(st.sets(st.sampled_from(litter))),
    )


@settings(max_examples=100)
@given(tree=trees(), pattern=st.sampled_from(["*", "*/*", "**/*"]))
def test_a_tree_gives_the_labels_and_parts_that_were_planted(tree, pattern):
    planted, strays, litter = tree
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        plant(root, [*planted, *strays, *litter])
        dataset = read_dataset("folder", folder)
        assert found(dataset.records, root) == planted
        assert dataset.notes.get("images_outside_class_folders", 0) == len(strays)
        for paths in ([folder], shell_glob(root, pattern)):
            listed = found(list_images(paths), root)
            assert {name: meaning for name, meaning in listed.items() if meaning[0]} == planted
            named = {name for name in strays if any(map((root / name).is_relative_to, paths))}
            assert set(listed) == set(planted) | named


def three_each(folders):
    return {f"{folder}/{n}.jpg": meaning for folder, meaning in folders.items() for n in range(3)}


def classes_only(*labels):
    return {label: (label, NONE) for label in labels}


@pytest.mark.parametrize(
    "folders",
    [
        classes_only("train", "car", "plane"),
        classes_only("train", "test", "car", "plane", "boat"),
        classes_only("train", "test_tube"),
        classes_only("train/red", "train/blue", "car/red", "car/blue"),
        classes_only(
            "train_station/day", "art_gallery/day", "train_station/dusk", "art_gallery/dusk"
        ),
        classes_only("fruit/apple/gala", "fruit/apple/fuji", "fruit/kiwi", "milk/oat"),
        {
            "chair/train": ("chair", TRAIN),
            "chair/test": ("chair", TEST),
            "bed/train": ("bed", TRAIN),
        },
        {"train/a": ("a", TRAIN), "test/query/b": ("b", QUERY), "test/gallery/b": ("b", GALLERY)},
        {"box_train/a": ("a", TRAIN), "box_test/b": ("b", GALLERY), "query/b": ("b", QUERY)},
        {
            "train/v2/a": ("a", TRAIN),
            "train/v2/b": ("b", TRAIN),
            "test/a": ("a", TEST),
            "test/b": ("b", TEST),
        },
        {
            "trainCut/a": ("a", TRAIN),
            "trainCut/b": ("b", TRAIN),
            "testFull/a": ("a", TEST),
            "testFull/b": ("b", TEST),
        },
        {
            "train/red mug": ("red mug", TRAIN),
            "train/b": ("b", TRAIN),
            "test/Red_Mug": ("red mug", TEST),
        },
        {"train/A": ("A", TRAIN), "train/a": ("a", TRAIN), "test/a": ("a", TEST)},
        {
            "train/x/kiwi": ("x/kiwi", TRAIN),
            "train/b": ("b", TRAIN),
            "test/x/y/kiwi": ("x/kiwi", TEST),
            "test/b": ("b", TEST),
        },
        {
            "train/x/kiwi": ("x/kiwi", TRAIN),
            "train/b": ("b", TRAIN),
            "test/y/kiwi": ("y/kiwi", TEST),
            "test/b": ("b", TEST),
        },
        {"train/1_23": ("1_23", TRAIN), "test/12_3": ("12_3", TEST)},
        {
            "train/a/images": ("a", TRAIN),
            "train/b/b": ("b", TRAIN),
            "val/a": ("a", VALIDATION),
            "val/b": ("b", VALIDATION),
        },
    ],
)
def test_parts_are_told_from_classes(tmp_path, folders):
    plant(tmp_path, three_each(folders))
    assert found(read_dataset("folder", str(tmp_path)).records, tmp_path) == three_each(folders)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["train/Mug", "train/mug", "test/MUG"], "differ only in case"),
        (["rgb_train/a", "rgb_test/a", "mask_train/a", "mask_test/a"], "The parts may be"),
        (["train/audi/1", "train/audi/2", "test/bmw/1", "test/bmw/2"], "may or may not"),
        ([f"{top}/{n}" for top in ("train", "unseen") for n in range(9)], "only one is named"),
    ],
)
def test_an_ambiguous_tree_is_refused_but_its_images_are_listed(tmp_path, folders, message):
    plant(tmp_path, [f"{folder}/1.jpg" for folder in folders])
    with pytest.raises(UserError, match=message):
        read_dataset("folder", str(tmp_path))
    assert list_images([str(tmp_path)]).labels.tolist() == [""] * len(folders)


def test_parts_without_class_folders_are_not_classes(tmp_path):
    plant(tmp_path, [f"{name}/1.jpg" for name in ("box_train", "box_test", "query", "gt_bbox")])
    with pytest.raises(UserError, match="no class folders"):
        read_dataset("folder", str(tmp_path))


def test_folders_beside_the_parts_are_left_out_and_named(tmp_path, caplog):
    folders = ["train/a", "train/b", "test/a", "test_old/a", "unsorted", "val/val"]
    plant(tmp_path, [f"{folder}/1.jpg" for folder in folders])
    dataset = read_dataset("folder", str(tmp_path))
    assert dataset.records.labels.tolist() == ["a", "a", "b"]
    assert dataset.notes["folders_left_out"] == ["test_old", "unsorted", "val"]
    assert "test_old, unsorted, val" in caplog.text


@pytest.mark.parametrize("logos", [1, 2, 3])
def test_logos_do_not_merge_a_brands_models(tmp_path, caplog, logos):
    models = three_each(classes_only(*(f"b{b}/m{m}" for b in range(3) for m in range(2))))
    plant(tmp_path, [*models, *(f"b{b}/logo.png" for b in range(logos))])
    dataset = read_dataset("folder", str(tmp_path))
    assert found(dataset.records, tmp_path) == models
    assert dataset.notes["images_outside_class_folders"] == logos
    assert "logo.png" in caplog.text


def test_a_class_keeps_its_subfolders_and_alone_its_name(tmp_path):
    plant(tmp_path, ["mug/1.jpg", "mug/2.jpg", "kettle/front.png", "kettle/details/lid.webp"])
    labels = read_dataset("folder", str(tmp_path)).records.labels
    assert labels.tolist() == ["kettle", "kettle", "mug", "mug"]
    for name in ("mug", "kettle"):
        for paths in ([str(tmp_path / name)], shell_glob(tmp_path, f"{name}/*")):
            assert list_images(paths).labels.tolist() == [name, name]
    assert list_images([str(tmp_path / "mug/1.jpg")]).labels.tolist() == [""]


def test_picked_folders_give_the_labels_that_each_gives_alone(tmp_path, caplog):
    plant(
        tmp_path,
        [f"{top}/{c}/1.jpg" for top in ("shop", "street", "query", "gallery") for c in "ab"],
    )

    def listed(*names):
        return list_images([str(tmp_path / name) for name in names])

    assert listed("shop", "street").labels.tolist() == ["a", "b", "a", "b"]
    assert "joined, such as 'a'" in caplog.text
    assert listed("query").labels.tolist() == listed("gallery").labels.tolist() == ["a", "b"]
    assert listed("query", "gallery").roles.tolist() == [QUERY, QUERY, GALLERY, GALLERY]


def test_picked_class_folders_keep_their_names(tmp_path):
    plant(tmp_path, [f"{name}/images/1.jpg" for name in "abc"])
    picked, whole = list_images(shell_glob(tmp_path, "[ab]")), list_images([str(tmp_path)])
    assert picked.labels.tolist() == whole.labels.tolist()[:2]


def test_a_folder_that_is_no_class_gives_no_label(tmp_path):
    plant(tmp_path, ["Photos/1.jpg", "Photos/2.jpg"])
    plant(tmp_path, ["market/query/1.jpg", "market/gallery/1.jpg"])
    for name in ("Photos", "market"):
        assert list_images([str(tmp_path / name)]).labels.tolist() == ["", ""]


def test_an_unreadable_subfolder_is_named_and_skipped(tmp_path, monkeypatch, caplog):
    plant(tmp_path, ["a/1.jpg", "b/1.jpg", "lost+found/1.jpg"])
    scandir = os.scandir

    def guarded(path):  # File modes would not stop a test that runs as root.
        if str(path).endswith("lost+found"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    dataset = read_dataset("folder", str(tmp_path))
    assert dataset.records.labels.tolist() == ["a", "b"]
    assert dataset.notes["unreadable_folders"] == ["lost+found"]
    assert "lost+found" in caplog.text
    assert list_images([str(tmp_path / at) for at in ("a", "lost+found")]).labels.tolist() == ["a"]
    with pytest.raises(UserError, match="Permission denied"):
        read_dataset("folder", str(tmp_path / "lost+found"))


def test_images_are_known_by_content_and_other_files_are_counted(tmp_path, caplog):
    plant(tmp_path, ["a/empty.jpg", "a/phone.HIF", "a/1.xml", "a/2.XML", "a/clip.mp4"])
    kinds = {"no_suffix": "JPEG", "x.jpg_large": "JPEG", "x.php": "PNG", "y.1": "WEBP", "z": "BMP"}
    for name, kind in (kinds | {"x.jpg.bak": "JPEG", "raw.NEF": "TIFF"}).items():
        Image.new("RGB", (4, 4)).save(tmp_path / "a" / name, kind)
    (tmp_path / "a/notes").write_text("BMW, seen from the side")
    os.mkfifo(tmp_path / "a/pipe")
    dataset = read_dataset("folder", str(tmp_path))
    names = {Path(path).name for path in dataset.records.paths}
    assert names == {"empty.jpg", "phone.HIF", *kinds}
    counts = {".xml": 2, "no suffix": 2, ".mp4": 1, ".bak": 1, ".nef": 1}
    assert dataset.notes["other_files"] == counts
    assert "2 .xml" in caplog.text
