import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bier_jax.data.augment import Augmentation, augment, centre_crop
from bier_jax.errors import UserError

IMAGE = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)


def views_of(image, size, labels=None, **how):
    labels = np.arange(200) if labels is None else labels
    images = np.broadcast_to(image, (len(labels), *image.shape))
    run = jax.jit(lambda key: augment(key, images, labels, size, Augmentation(**how), jnp.float32))
    return jax.device_get(run(jax.random.key(0)))


def distinct(views):
    return {np.asarray(view, np.float32).tobytes() for view in views}


def test_views_are_every_crop_and_its_mirror_image_and_nothing_else():
    crops = [IMAGE[y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    assert distinct(views_of(IMAGE, 4)[0]) == distinct(crops)
    mirrored = [crop[:, ::-1] for crop in crops]
    assert distinct(views_of(IMAGE, 4, flip=True)[0]) == distinct(crops + mirrored)


def test_resized_crops_cover_the_asked_range_of_areas():
    ramps = np.stack([*np.mgrid[:64, :64], np.zeros((64, 64))], axis=-1).astype(np.uint8)
    views = views_of(ramps, 8, min_area=0.25)[0]
    spans = np.ptp(views[..., :2], axis=(1, 2)) * 8 / 7
    areas = spans.prod(1) / 64**2
    assert 0.24 < areas.min() < 0.3
    assert 0.9 < areas.max() <= 1.001


def test_each_turn_is_a_class_and_a_class_keeps_one_turn_in_a_batch():
    views, labels = views_of(IMAGE, 6, np.arange(200) // 2, turned_classes=True)
    turns = [np.rot90(side, k) for side in (IMAGE, IMAGE[::-1]) for k in range(4)]
    assert distinct(views) == distinct(turns)
    np.testing.assert_array_equal(labels[::2], labels[1::2])
    np.testing.assert_array_equal(labels // 8, np.arange(200) // 2)
    assert all(len(distinct(views[labels % 8 == turn])) == 1 for turn in range(8))


def test_distortion_moves_pixels_by_no_more_than_its_strength_allows():
    ramps = np.stack([*np.mgrid[:32, :32], np.zeros((32, 32))], axis=-1).astype(np.uint8)
    moved = np.abs(views_of(ramps, 32, distortion=0.1)[0] - ramps)
    assert 3 < moved.max() <= 0.1 * (15.5 + 15.5 + 16)


def test_views_need_not_be_square():
    tall = IMAGE[:, :3]
    np.testing.assert_array_equal(centre_crop(tall[None], (4, 1))[0], tall[1:5, 1:2])
    crops = [tall[y : y + 4, x : x + 2] for y in range(3) for x in range(2)]
    assert distinct(views_of(tall, (4, 2))[0]) == distinct(crops)
    np.testing.assert_allclose(
        views_of(tall, (4, 1), distortion=1e-7)[0][0], tall[1:5, 1:2], 0, 0.01
    )
    ramps = np.stack([*np.mgrid[:64, :32], np.zeros((64, 32))], axis=-1).astype(np.uint8)
    spans = np.ptp(views_of(ramps, (8, 4), min_area=0.25)[0][..., :2], axis=(1, 2)) * [8 / 7, 4 / 3]
    assert 0.24 < spans.prod(1).min() / (64 * 32) < 0.3
    with pytest.raises(UserError, match="6 x 3 pixels cannot be given quarter turns"):
        views_of(tall, (4, 2), turned_classes=True)


def test_lighting_scales_contrast_and_brightness_within_its_strength():
    dull = (100 + IMAGE // 16).astype(np.uint8)
    views = views_of(dull, 6, lighting=0.5)[0].reshape(200, -1)
    for change, most in ((views.std(1) / dull.std(), 0.5), (views.mean(1) / dull.mean(), 0.25)):
        assert np.log([change.min(), change.max()]) == pytest.approx([-most, most], abs=0.03)
