"""Each benchmark's reader, on a small tree in its documented layout."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import scipy.io

from bier_jax.data.records import Role
from bier_jax.data.sources import read_dataset
from bier_jax.errors import UserError

TRAIN, TEST = Role.TRAIN, Role.TEST
BOX = ("bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2")
CAR_CLASSES = {"train": (98, 174), "test": (99, 1)}
CAR_BOX = (np.uint8(3), np.uint8(1), np.uint8(255), np.uint8(16))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def table(dataset):
    return list(zip(dataset.records.labels.tolist(), dataset.records.roles.tolist(), strict=True))


@pytest.fixture
def cub(tmp_path, write_image):
    folder = tmp_path / "CUB_200_2011"
    for name in ("100.A/a.jpg", "101.B/b.jpg", "101.B/c.jpg", "101.B/extra.jpg"):
        write_image(f"CUB_200_2011/images/{name}")
    write_text(folder / "images.txt", "1 100.A/a.jpg\n2 101.B/b.jpg\n3 101.B/c.jpg\n")
    write_text(folder / "image_class_labels.txt", "3 101\n1 100\n2 101\n")
    write_text(folder / "bounding_boxes.txt", "1 2.5 3.0 10.0 5.0\n2 0 0 99 99\n3 1 1 4 4\n")
    return folder


def test_cub(cub):
    whole = read_dataset("cub", str(cub.parent))
    assert table(whole) == [("100", TRAIN), ("101", TEST), ("101", TEST)]
    assert (whole.records.boxes, whole.notes["protocol"]) == (None, "whole")
    assert whole.notes["count_differences"]["test"] == {
        "found": {"images": 2, "classes": 1},
        "official": {"images": 5924, "classes": 100},
    }
    cropped = read_dataset("cub", str(cub), crop_to_box=True)
    assert (cropped.records.box(0), cropped.notes["protocol"]) == ((2.5, 3, 12.5, 8), "cropped")


def test_a_sample_with_only_the_first_classes_is_cut_in_its_middle(cub):
    write_text(cub / "image_class_labels.txt", "1 1\n2 2\n3 2\n")
    assert table(read_dataset("cub", str(cub))) == [("1", TRAIN), ("2", TEST), ("2", TEST)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 2.5 3 10 5\r\n\r\n2 0 0 9 9\r\n3 1 1 4 4",
        "Boxes, 2011\nID;X;Y;W;H\n1;2,5;3,0;10;5;\n;;;;\n2;0;0;9;9;\n3;1;1;4;4;\n",
        '"1","2.5","3","10","5"\n"2","0","0","9","9"\n"3","1","1","4","4"\n',
        "1\t2.5\t3\t10\t5\r2\t0\t0\t9\t9\r3\t1\t1\t4\t4\r",
        "  1   2.5 3\t10  5 \n2 0 0 9 9\n3 1 1 4 4\n",
    ],
)
def test_annotations_read_the_same_however_they_were_saved(cub, text):
    (cub / "bounding_boxes.txt").write_bytes(text.encode())
    boxes = read_dataset("cub", str(cub), crop_to_box=True).records.boxes
    assert boxes.tolist() == [[2.5, 3, 12.5, 8], [0, 0, 9, 9], [1, 1, 5, 5]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("image_class_labels.txt", "1 100\n2\n3 101\n", r"labels\.txt, line 2"),
        ("image_class_labels.txt", "1 x\n2 101\n3 101\n", r"labels\.txt, line 1"),
        ("image_class_labels.txt", "1 100\n2 101\n", "no row for image 3"),
        ("bounding_boxes.txt", "1 0 0 9 9\n2 0 0 1,200 9\n", r"boxes\.txt, line 2"),
        ("images.txt", "", "no rows like"),
        ("images.txt", "1 100.A/a.jpg\n2 gone.jpg\n", r"1 of the 2 .*gone\.jpg.*CUB_200_2011\.tgz"),
    ],
)
def test_damaged_annotations_are_named(cub, name, text, message):
    write_text(cub / name, text)
    with pytest.raises(UserError, match=message):
        read_dataset("cub", str(cub))


def write_mat(path, fields, rows):
    path.parent.mkdir(exist_ok=True)
    scipy.io.savemat(path, {"annotations": np.array(rows, [(field, object) for field in fields])})


def cars_devkit(root, write_image, doubled=False, size=(255, 16)):
    for half, name in (
        ("train", "devkit/cars_train_annos"),
        ("test", "cars_test_annos_withlabels"),
    ):
        rows = [(*CAR_BOX, label, f"0000{n}.jpg") for n, label in enumerate(CAR_CLASSES[half], 1)]
        write_mat(root / f"{name}.mat", (*BOX, "class", "fname"), rows)
        for *_, image in rows:
            write_image(f"cars_{half}/" * (1 + doubled) + image, size)


def cars_doubled(root, write_image):
    cars_devkit(root, write_image, doubled=True)


def cars_single_folder(root, write_image):
    labels = [*CAR_CLASSES["train"], *CAR_CLASSES["test"]]
    rows = [(f"car_ims/00000{n}.jpg", *CAR_BOX, label, n > 2) for n, label in enumerate(labels, 1)]
    write_mat(root / "cars_annos.mat", ("relative_im_path", *BOX, "class", "test"), rows)
    for name, *_ in rows:
        write_image(name, (255, 16))


def cars_class_folders(root, write_image):
    for half, labels in CAR_CLASSES.items():
        rows = [f"0000{n}.jpg,3,1,255,16,{label}\n" for n, label in enumerate(labels, 1)]
        write_text(root / f"anno_{half}.csv", "".join(rows))
        for n, label in enumerate(labels, 1):
            write_image(f"car_data/car_data/{half}/Ram C-V {label}/0000{n}.jpg", (255, 16))


@pytest.mark.parametrize(
    "make", [cars_devkit, cars_doubled, cars_single_folder, cars_class_folders]
)
def test_cars_halves_are_merged_and_split_by_class(tmp_path, write_image, make):
    make(tmp_path, write_image)
    dataset = read_dataset("cars", str(tmp_path), crop_to_box=True)
    assert table(dataset) == [("98", TRAIN), ("174", TEST), ("99", TEST), ("1", TRAIN)]
    assert dataset.records.boxes.tolist() == [[2, 0, 255, 16]] * 4
    assert len(set(dataset.records.paths)) == 4


def test_cars_in_parquet(tmp_path, write_image):
    (tmp_path / "data").mkdir()
    for half, labels in CAR_CLASSES.items():
        images = [{"bytes": write_image(f"{label}.jpg").read_bytes()} for label in labels]
        shard = pyarrow.table({"image": images, "label": [label - 1 for label in labels]})
        pyarrow.parquet.write_table(shard, tmp_path / "data" / f"{half}-00000-of-00001.parquet")
    dataset = read_dataset("cars", str(tmp_path))
    assert table(dataset) == [("98", TRAIN), ("174", TEST), ("99", TEST), ("1", TRAIN)]
    assert dataset.records.read(2) == (tmp_path / "99.jpg").read_bytes()
    with pytest.raises(UserError, match="no boxes"):
        read_dataset("cars", str(tmp_path), crop_to_box=True)


def test_cars_without_test_classes_say_what_to_get(tmp_path, write_image):
    cars_devkit(tmp_path, write_image)
    (tmp_path / "cars_test_annos_withlabels.mat").unlink()
    write_mat(tmp_path / "devkit/cars_test_annos.mat", (*BOX, "fname"), [(*CAR_BOX, "00001.jpg")])
    with pytest.raises(UserError, match=r"cars_test_annos\.mat has no 'class'.*withlabels"):
        read_dataset("cars", str(tmp_path))


def test_cars_whose_annotations_match_no_images_say_what_to_get(tmp_path, write_image):
    write_image("cars_test/cars_test/00001.jpg")
    write_mat(tmp_path / "cars_annos.mat", ["relative_im_path"], [("car_ims/000001.jpg",)])
    with pytest.raises(UserError, match=r"cars_annos\.mat names images in car_ims.*withlabels"):
        read_dataset("cars", str(tmp_path))


def test_a_copy_that_its_boxes_do_not_fit_is_flagged_and_never_cropped(tmp_path, write_image):
    cars_devkit(tmp_path, write_image, size=(16, 16))
    notes = read_dataset("cars", str(tmp_path)).notes
    assert notes["protocol"] == "cropped" and "not the original" in notes["not_original"]
    with pytest.raises(UserError, match=r"Cannot crop.*not the original"):
        read_dataset("cars", str(tmp_path), crop_to_box=True)


def test_sop(tmp_path, write_image):
    for name, class_id in (("train", 1), ("test", 11319)):
        write_image(f"SOP/bicycle_final/{class_id}_0.JPG")
        rows = (
            f"image_id class_id super_class_id path\n7 {class_id} 2 bicycle_final/{class_id}_0.JPG"
        )
        write_text(tmp_path / f"SOP/Ebay_{name}.txt", rows)
    dataset = read_dataset("sop", str(tmp_path))
    assert table(dataset) == [("1", TRAIN), ("11319", TEST)]
    assert dataset.ks == (1, 10, 100, 1000)


@pytest.mark.parametrize("inside", ["", "Img/"])
def test_inshop(tmp_path, write_image, inside):
    text = "3\nimage_name item_id evaluation_status\n"
    for item, status in (("id_01", "train"), ("id_02", "query"), ("id_02", "gallery")):
        write_image(f"{inside}img/MEN/{item}/{status}.jpg")
        text += f"img/MEN/{item}/{status}.jpg          {item} {status}\n"
    write_text(tmp_path / "Eval/list_eval_partition.txt", text)
    assert table(read_dataset("inshop", str(tmp_path))) == [
        ("id_01", TRAIN),
        ("id_02", TEST | Role.QUERY),
        ("id_02", TEST | Role.GALLERY),
    ]


def test_vehicleid(tmp_path, write_image):
    lists = {
        "train_list": "0000001 5\n",
        "test_list_800": "0000020 6\n",
        "test_list_1600": "20 6\n300 7\n",
        "test_list_2400": "0004000 8\n",
    }
    for name, text in lists.items():
        write_text(tmp_path / f"train_test_split/{name}.txt", text)
    paths = [str(write_image(f"image/{number:07d}.jpg")) for number in (1, 20, 300, 4000)]
    dataset = read_dataset("vehicleid", str(tmp_path))
    assert dataset.records.paths.tolist() == paths
    assert table(dataset) == [
        ("5", TRAIN),
        ("6", TEST | Role.SMALL | Role.MEDIUM),
        ("7", TEST | Role.MEDIUM),
        ("8", TEST | Role.LARGE),
    ]


def test_omniglot_tells_alphabets_apart(tmp_path, write_image):
    for folder in ("background/Greek", "background/Latin", "evaluation/Tengwar"):
        write_image(f"images_{folder}/character01/1.png")
    assert table(read_dataset("omniglot", str(tmp_path))) == [
        ("Greek/character01", TRAIN),
        ("Latin/character01", TRAIN),
        ("Tengwar/character01", TEST),
    ]


@pytest.mark.parametrize(
    ("layout", "needed"),
    [("sop", "Ebay_train"), ("inshop", "list_eval_partition"), ("vehicleid", "train_test_split")],
)
def test_a_set_without_a_public_source_says_what_to_obtain(tmp_path, layout, needed):
    for root in ("", str(tmp_path), str(tmp_path / "absent")):
        with pytest.raises(UserError, match=rf"set data\.root to the folder.*{needed}"):
            read_dataset(layout, root)
