"""Class folders and manifests."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest

from bier_jax.data.records import Role
from bier_jax.data.sources import list_images, read_dataset
from bier_jax.errors import UserError


def listing(records, root):
    names = [Path(path).relative_to(root).as_posix() for path in records.paths]
    return list(zip(names, records.labels.tolist(), strict=True))


def test_class_folders_as_people_have_them(tmp_path, write_image):
    root, decomposed = tmp_path / "my photos", unicodedata.normalize("NFD", "café")
    wanted = ["b [1]/A.JPG", "b [1]/more/b.webp", f"{decomposed}/c.tiff"]
    litter = ["b [1]/._A.JPG", ".thumbs/d.png", "__MACOSX/e.png", "b [1]/@eaDir/f.jpg", "cover.png"]
    for name in wanted + litter:
        write_image(f"my photos/{name}")
    (root / "b [1]" / "Thumbs.db").write_text("")
    (root / "linked").symlink_to(write_image("elsewhere/g.png").parent)
    (root / "b [1]" / "loop").symlink_to(root)
    dataset = read_dataset("folder", str(root))
    assert listing(dataset.records, root) == list(
        zip([*wanted, "linked/g.png"], ["b [1]", "b [1]", "café", "linked"], strict=True)
    )
    assert dataset.notes["images_outside_class_folders"] == 1


def test_nested_and_wrapped_class_folders(tmp_path, write_image):
    for name in ("ford/van", "ford/ka", "fiat/van"):
        write_image(f"download/images/{name}/1.png")
    labels = read_dataset("folder", str(tmp_path)).records.labels
    assert labels.tolist() == ["fiat/van", "ford/ka", "ford/van"]


def test_folders_named_for_parts_give_roles(tmp_path, write_image):
    for name in ("Train/a", "gallery/b", "query/b", "val/a"):
        write_image(f"{name}/1.png")
    records = read_dataset("folder", str(tmp_path)).records
    assert records.labels.tolist() == ["a", "b", "b", "a"]
    gallery, query = Role.TEST | Role.GALLERY, Role.TEST | Role.QUERY
    assert records.roles.tolist() == [Role.TRAIN, gallery, query, Role.VALIDATION]


def test_a_folder_without_classes_or_images_is_refused(tmp_path, write_image):
    with pytest.raises(UserError, match="no images"):
        read_dataset("folder", str(tmp_path))
    write_image("1.png")
    with pytest.raises(UserError, match="no class folders"):
        read_dataset("folder", str(tmp_path))


def test_list_images_joins_files_folders_and_manifests_without_repeats(tmp_path, write_image):
    for name in ("z.png", "y.png", "tree/a/1.png", "tree/b/1.png", "cats/1.png"):
        write_image(name)
    (tmp_path / "list.csv").write_text("path\ny.png\nz.png\n")
    records = list_images([str(tmp_path / name) for name in ("z.png", "tree", "list.csv", "cats")])
    assert listing(records, tmp_path) == [
        ("z.png", ""),
        ("tree/a/1.png", "a"),
        ("tree/b/1.png", "b"),
        ("y.png", ""),
        ("cats/1.png", "cats"),
    ]
    with pytest.raises(UserError, match=r"typo\.png does not exist"):
        list_images([str(tmp_path / "typo.png")])


@pytest.fixture
def manifest(tmp_path, write_image):
    write_image("x/crème 1.png")
    write_image("x/b.png")

    def read(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_dataset("folder", str(tmp_path / "list.csv"))

    return read


PLAIN = "path,label,split\nx/crème 1.png,été,train\nx/b.png,007,test\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n"), "utf-8-sig"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        (PLAIN.replace(",", ";"), "cp1252"),
        (PLAIN.replace(",", " , ").replace("\n", "\r"), "utf-8"),
        ("Image file list,,\n\n" + PLAIN.replace("\nx", "\n,,\n\nx"), "utf-8"),
        (unicodedata.normalize("NFD", PLAIN), "utf-8"),
        (PLAIN + PLAIN, "utf-8"),
        (',Split,Class,File Name\n0,TRAIN,été,X\\CRÈME 1.PNG\n1,Test,"007",./x/b.png', "utf-8"),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(manifest, tmp_path, text, encoding):
    records = manifest(text, encoding).records
    assert listing(records, tmp_path) == [("x/crème 1.png", "été"), ("x/b.png", "007")]
    assert records.roles.tolist() == [Role.TRAIN, Role.TEST]


def test_labels_ignore_the_kind_of_space_but_not_letter_case(manifest, caplog):
    records = manifest("path,label\nx/b.png,red\xa0 van\nx/crème 1.png,Red van\n").records
    assert records.labels.tolist() == ["red van", "Red van"]
    assert "two classes" in caplog.text


def test_the_table_of_open_metric_learning(manifest):
    dataset = manifest(
        "label,path,split,is_query,is_gallery,x_1,x_2,y_1,y_2,category\n"
        "1,x/b.png,train,,,1,9,2,8,shoes\n"
        "2,x/b.png,validation,True,False,10,19,2,8,shoes\n"
        "2,x/crème 1.png,validation,False,True,,,,,shoes\n"
    )
    records = dataset.records
    assert [records.box(index) for index in range(3)] == [(1, 2, 9, 8), (10, 2, 19, 8), None]
    query, gallery = Role.VALIDATION | Role.QUERY, Role.VALIDATION | Role.GALLERY
    assert records.roles.tolist() == [Role.TRAIN, query, gallery]
    assert dataset.notes["protocol"] == "cropped"


def test_roles_without_a_split_and_boxes_by_size(manifest):
    text = "path;label;role;x;y;width;height\nx/b.png;1;;1,5;2;4;5\nx/crème 1.png;2;query\n"
    records = manifest(text).records
    assert records.roles.tolist() == [Role.TRAIN, Role.TEST | Role.QUERY]
    np.testing.assert_array_equal(records.boxes, [[1.5, 2, 5.5, 7], [np.nan] * 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'path' column"),
        ("x/b.png,1\n", "no 'path' column"),
        ("path,colour\nx/b.png,red\n", "no 'label' column"),
        ("path,label\n", "no rows"),
        ("path,label\nx/b.png,\n", "line 2: x/b.png has no label"),
        ("path,label\nx/b.png,Ford, Ka\n", "line 2: it has more cells"),
        ("path,label\nx/b.png,1\n\nx/b.png,2\n", "line 4: line 2 gives x/b.png another label"),
        ("path,label\nx/gone.png,1\n", r"not there, such as .*gone\.png"),
        ("path,label,split\nx/b.png,1,dev\n", "line 2: the split is 'dev'"),
        ("path,label,split\nx/b.png,1,train\nx/crème 1.png,1,\n", "line 3: the split is empty"),
        ("path,label,is_query\nx/b.png,1,maybe\n", "line 2: is_query is 'maybe'"),
        ('path,label\nx/b.png,"1\nx/crème 1.png,2\n', "line 3: .* unclosed quote"),
        ("path;label;x1;y1;x2;y2\nx/b.png;1;0;0;2,200;5\n", "line 2: .* thousands"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0,0,inf,5\n", "line 2: .* four numbers"),
        ("path,label,x1,y1\nx/b.png,1,0,0\n", "part of a box"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0,0,,5\n", "line 2: .* four numbers"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0.1,0.1,0.9,0.9\n", "line 2: .* not fractions"),
    ],
)
def test_a_mistake_in_a_manifest_is_named(manifest, text, message):
    with pytest.raises(UserError, match=message):
        manifest(text)
