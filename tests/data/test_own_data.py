"""Class folders and manifests."""

import io
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

from bier_jax.data.records import Role
from bier_jax.data.sources import list_images, read_dataset, scored_rows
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
    for name in ("z.png", "y.png", "tree/a/1.png", "tree/b/1.png", "far/cats/1.png"):
        write_image(name)
    (tmp_path / "list.csv").write_text("path\ny.png\nz.png\n")
    names = ("z.png", "tree", "list.csv", "far/cats", "tree/a")
    records = list_images([str(tmp_path / name) for name in names])
    assert listing(records, tmp_path) == [
        ("z.png", ""),
        ("tree/a/1.png", "a"),
        ("tree/b/1.png", "b"),
        ("y.png", ""),
        ("far/cats/1.png", "cats"),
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


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (("red\xa0 van", "red van"), ["red van", "red van"]),
        (("1", "1.0"), ["1", "1"]),
        (("12,00", "1.200000000000000000e+01"), ["12", "12"]),
        (("007", "7"), ["007", "7"]),
        (("1.1", "1.10"), ["1.1", "1.10"]),
        (("7E+00", "1.000"), ["7", "1.000"]),
    ],
)
def test_labels_lose_only_what_saving_added(manifest, cells, labels):
    text = "path;label\nx/b.png;{}\nx/crème 1.png;{}\n".format(*cells)
    assert manifest(text).records.labels.tolist() == labels


@pytest.mark.parametrize("word", ["NA", "#N/A", "NULL", "nan", "<NA>", "#VALUE!"])
def test_a_word_for_a_missing_value_is_no_label(manifest, tmp_path, word):
    with pytest.raises(UserError, match=r"line 2: x/b\.png has no label"):
        manifest(f"path,label\nx/b.png,{word}\nx/crème 1.png,a\n")
    assert list_images([str(tmp_path / "list.csv")]).labels.tolist() == ["", "a"]


@pytest.mark.parametrize(
    ("header", "first", "second", "unused"),
    [
        ("class_name,class_id", "mug,1", "pan,2", ["class_name"]),
        ("class,label", "shoes,1", "shoes,2", ["class"]),
        ("label,left", "1,yes", "2,no", ["left"]),
        ("identity,set,date", "1,spring,x", "2,autumn,y", ["set", "date"]),
    ],
)
def test_the_label_column_is_found_and_the_rest_are_named(
    manifest, caplog, header, first, second, unused
):
    dataset = manifest(f"path,{header}\nx/b.png,{first}\nx/crème 1.png,{second}\n")
    assert dataset.records.labels.tolist() == ["1", "2"]
    assert dataset.notes["unused_columns"] == unused
    assert f"not used: {', '.join(unused)}." in caplog.text


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("width,height,x,y,w,h", "96,64,10,11,20,22"),
        ("w,h,x,y,width,height", "96,64,10,11,20,22"),
        ("width,height,x,y,width,height", "96,64,10,11,20,22"),
        ("width,height,xmin,ymin,xmax,ymax", "96,64,10,11,30,33"),
        ("width,height,bbox_x,bbox_y,bbox_w,bbox_h", "96,64,10,11,20,22"),
        ("left,top,width,height", "10,11,20,22"),
        ("width,height,bbox", '96,64,"[10, 11, 20.0, 22]"'),
        ("bbox", "[10. 11. 20. 22.]"),
        ("bbox", '"(10,11,20,22)"'),
    ],
)
def test_a_box_in_any_of_its_forms(manifest, header, cells):
    records = manifest(f"path,label,{header}\nx/b.png,a,{cells}\nx/crème 1.png,a\n").records
    assert [records.box(0), records.box(1)] == [(10, 11, 30, 33), None]


@pytest.mark.parametrize("heading", ["group", "Sequence", "video_id"])
def test_groups_are_read_and_carried(manifest, tmp_path, write_image, heading):
    plain = manifest("path,label\nx/b.png,a\nx/crème 1.png,a\n").records
    records = manifest(f"path,label,{heading}\nx/b.png,a,3.0\nx/crème 1.png,a,NA\n").records
    assert (records.groups.tolist(), plain.groups) == (["3", ""], None)
    assert (records.take([1, 0]).groups.tolist(), records.take([1]).groups) == (["", "3"], None)
    assert records.annotation_digest() != plain.annotation_digest()
    joined = list_images([str(write_image("z.png")), str(tmp_path / "list.csv")])
    assert joined.groups.tolist() == ["", "3", ""]


@pytest.mark.parametrize("name", ["list.xlsx", "list.npy", "sheet.csv", "array.csv"])
def test_a_table_that_is_not_text_says_what_to_save_it_as(tmp_path, name):
    content = io.BytesIO()
    if name in ("list.npy", "array.csv"):
        np.save(content, np.arange(3))
    else:
        with zipfile.ZipFile(content, "w") as sheet:
            sheet.writestr("xl/workbook.xml", "<workbook/>")
    (tmp_path / name).write_bytes(content.getvalue())
    with pytest.raises(UserError, match=r"Save .* as CSV"):
        read_dataset("folder", str(tmp_path / name))
    with pytest.raises(UserError, match=r"Save .* as CSV"):
        list_images([str(tmp_path / name)])


@pytest.mark.parametrize(
    ("cells", "rows"),
    [
        (["a,train", "b,val", "c,test", ",test"], [2]),
        (["a,train", "b,val", "b,val", ",test"], [1, 2]),
        (["a,train", "b,query", "b,gallery", "b,test"], [1, 2]),
        (["a,", ",", "b,", "b,"], [0, 2, 3]),
    ],
)
def test_the_rows_to_score(tmp_path, write_image, cells, rows):
    lines = [f"{write_image(f'{row}.png')},{text}\n" for row, text in enumerate(cells)]
    (tmp_path / "list.csv").write_text("path,label,split\n" + "".join(lines))
    assert scored_rows(list_images([str(tmp_path / "list.csv")])).tolist() == rows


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
        ('path,label,note\nx/b.png,1,"big\nx/crème 1.png,2,\n', "line 3: .* unclosed quote"),
        ('note,label,path\n"big,1,x/b.png\n12",2,x/crème 1.png\n', "line 3: .* unclosed quote"),
        ("path;label;x1;y1;x2;y2\nx/b.png;1;0;0;2,200;5\n", "line 2: .* thousands"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0,0,inf,5\n", "line 2: .* four numbers"),
        ("path,item_id,class\nx/b.png,1,shoes\nx/crème 1.png,2,shoes\n", "'class' and 'item_id'"),
        ("path,label,label\nx/b.png,1,a\nx/crème 1.png,2,a\n", "ambiguous"),
        ("path,label,clip,track\nx/b.png,1,a,1\nx/crème 1.png,1,a,2\n", "each be the group"),
        ("path,label\nx/b.png,Mug\nx/crème 1.png,mug\n", "line 3: .* letter case .* line 2"),
        ("path;label\nx/b.png;1200\nx/crème 1.png;1,200\n", "'1,200' differs only"),
        ("path;label\nx/b.png;1\nx/crème 1.png;1.000\n", "'1.000' differs only"),
        ("path,label\nx/b.png,9.9824E+14\n", "line 2: .* lost digits"),
        ('path,label,bbox\nx/b.png,1,"[1, 2, 30]"\n', "line 2: .* four numbers"),
        ("path,label,x1,y1\nx/b.png,1,0,0\n", "part of a box"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0,0,,5\n", "line 2: .* four numbers"),
        ("path,label,x1,y1,x2,y2\nx/b.png,1,0.1,0.1,0.9,0.9\n", "line 2: .* not fractions"),
    ],
)
def test_a_mistake_in_a_manifest_is_named(manifest, text, message):
    with pytest.raises(UserError, match=message):
        manifest(text)
