import os
import shutil
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from bier_jax.data import batches, store
from bier_jax.data.batches import decode_batches, map_ahead
from bier_jax.data.decode import BrokenImage, Geometry
from bier_jax.data.records import Records
from bier_jax.data.sources import list_images
from bier_jax.data.store import choose_mode, open_store
from bier_jax.errors import UserError

pytestmark = pytest.mark.usefixtures("cache")
GEOMETRY = Geometry(16)
MODES = ("device", "disk", "stream")


def opened(folder, mode="auto", device_bytes=0, **options):
    records = list_images([str(folder)])
    return open_store(records, GEOMETRY, mode=mode, device_bytes=device_bytes, **options)


def centres(folder):
    """The images are 20 x 16, so their centre squares need no resizing."""
    return np.stack([np.asarray(Image.open(path))[:, 2:18] for path in sorted(folder.glob("*/*"))])


def indices_at(step):
    return np.random.default_rng(step).integers(21, size=5)


def forbid_reading(monkeypatch):
    monkeypatch.setattr(Records, "read", lambda *_: pytest.fail("An image was read."))


@pytest.mark.parametrize("mode", MODES)
def test_all_modes_give_the_files_pixels(photos, mode):
    images, expected = opened(photos, mode), centres(photos)
    np.testing.assert_array_equal(images.take(np.arange(21)[::-1]), expected[::-1])
    streamed = list(images.stream(indices_at, 3, 12))
    np.testing.assert_array_equal(streamed, [expected[indices_at(step)] for step in range(3, 12)])
    assert images.take([]).shape == (0, 16, 16, 3)
    assert list(images.stream(indices_at, 4, 4)) == []


def test_a_batch_smaller_than_the_thread_count_streams(photos, monkeypatch):
    monkeypatch.setattr(store, "thread_count", lambda: 8)
    (batch,) = opened(photos, "stream").stream(indices_at, 0, 1)
    np.testing.assert_array_equal(batch, centres(photos)[indices_at(0)])


@pytest.mark.parametrize("mode", ["disk", "stream"])
def test_closing_a_stream_ends_its_threads(photos, mode):
    images = opened(photos, mode)
    before = set(threading.enumerate())
    stream = images.stream(indices_at, 0, 10**6)
    next(stream)
    workers = set(threading.enumerate()) - before
    stream.close()
    for worker in workers:
        worker.join(timeout=30)
    assert workers and not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("mode", MODES)
def test_all_modes_find_a_jpeg_that_is_cut_short(photos, write_image, mode):
    path = write_image("photos/a/00.jpg", size=(200, 200))
    path.write_bytes(path.read_bytes()[:-2000])
    images = opened(photos, mode)
    assert list(images.survey.broken) == [1]
    assert str(path) in images.survey.broken[1]
    assert not images.take([1]).any()


def test_an_image_that_breaks_during_a_run_stops_it(photos):
    images = opened(photos, "stream")
    (photos / "a" / "0.png").unlink()
    with pytest.raises(BrokenImage, match=r"0\.png"):
        next(images.stream(lambda _: np.array([0, 1]), 0, 2))


def test_auto_chooses_by_size(photos, monkeypatch, caplog):
    needed = 21 * 16 * 16 * 3
    caplog.set_level("INFO")
    records = list_images([str(photos)])
    forbid_reading(monkeypatch)

    def chosen(device_bytes=0, mode="auto", hosts=1):
        return choose_mode(records, GEOMETRY, mode=mode, device_bytes=device_bytes, hosts=hosts)

    assert chosen(needed) == "device"
    assert chosen(needed, hosts=2) == chosen(needed, mode="stream") == "stream"
    assert "Image store: device" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=needed - 1))
        assert chosen() == "stream"
        with pytest.raises(UserError, match="BIER_CACHE"):
            opened(photos, "disk")
    assert chosen(needed - 1) == "disk"


@pytest.mark.parametrize("mode", ["disk", "stream"])
def test_reopening_reads_no_image(photos, mode, monkeypatch):
    (photos / "b" / "2.png").write_bytes(b"")
    first = opened(photos, mode).survey
    forbid_reading(monkeypatch)
    second = opened(photos, mode).survey
    assert (second.content_id, second.broken) == (first.content_id, first.broken)


def test_the_cache_is_rebuilt_when_images_are_added_or_changed(photos, write_image, cache):
    seen = {opened(photos, "disk").survey.content_id}
    write_image("photos/c/7.png")
    seen.add(opened(photos, "disk").survey.content_id)
    changed = photos / "b" / "3.png"
    status = changed.stat()
    shutil.copyfile(photos / "c" / "7.png", changed)
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    images = opened(photos, "disk")
    np.testing.assert_array_equal(images.pixels, centres(photos))
    assert len(seen | {images.survey.content_id}) == 3
    assert len(list(cache.glob("pixels/*/*"))) == 1


@pytest.mark.parametrize("kind", ["pixels/*/*", "surveys/*"])
@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-99], lambda data: data[:60], lambda data: data[::-1]],
)
def test_a_damaged_cache_is_rebuilt(photos, cache, monkeypatch, kind, damage):
    content_id = opened(photos, "disk").survey.content_id
    (path,) = cache.glob(kind)
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        images = opened(photos, "disk")
        np.testing.assert_array_equal(images.pixels, centres(photos))
        assert images.survey.content_id == content_id
        forbid_reading(monkeypatch)


@pytest.mark.parametrize("mode", ["auto", *MODES])
def test_a_store_needs_no_writable_cache(photos, monkeypatch, mode):
    monkeypatch.setenv("BIER_CACHE", str(photos / "a" / "0.png"))
    np.testing.assert_array_equal(opened(photos, mode).take(np.arange(21)), centres(photos))


def test_an_interrupted_cache_leaves_nothing(photos, cache, monkeypatch):
    real_read = Records.read

    def read(records, index):
        if index == 18:
            raise KeyboardInterrupt
        return real_read(records, index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Records, "read", read)
        opened(photos, "disk")
    assert not list(cache.glob("pixels/*/*"))
    np.testing.assert_array_equal(opened(photos, "disk").pixels, centres(photos))


def test_content_id_follows_contents_and_labels_but_not_place(photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "elsewhere")
    original = opened(photos, "device").survey.content_id
    assert opened(moved, "stream").survey.content_id == original
    (moved / "c").rename(moved / "d")
    assert opened(moved, "stream").survey.content_id != original


def test_hosts_join_their_surveys_though_one_has_it_cached(photos, tmp_path):
    folders = [shutil.copytree(photos, tmp_path / f"host{host}") for host in range(4)]
    for folder in folders:
        (folder / "a" / "5.png").write_bytes(b"")
    alone = opened(folders[0], "stream").survey
    sent, barrier = {}, threading.Barrier(4, timeout=60)

    def run(host):
        def gather(array):
            assert host not in sent and array.dtype == np.uint8
            sent[host] = array
            barrier.wait()
            return np.stack([sent[other] for other in range(4)])

        return opened(folders[host], device_bytes=10**9, share=(host, 4), gather=gather)

    with ThreadPoolExecutor(4) as pool:
        for images in pool.map(run, range(4)):
            assert images.pixels is None
            assert (images.survey.content_id, list(images.survey.broken)) == (alone.content_id, [5])


def test_batches_come_in_order_without_the_broken(photos):
    expected, records = centres(photos), list_images([str(photos)])
    (photos / "a" / "2.png").write_bytes(b"")
    (photos / "c" / "6.png").unlink()
    indices, pixels, broken = zip(*decode_batches(records, GEOMETRY, 20), strict=True)
    assert [part.tolist() for part in indices] == [[0, 1, *range(3, 20)], []]
    np.testing.assert_array_equal(np.concatenate(pixels), expected[indices[0]])
    assert [list(part) for part in broken] == [[2], [20]]


def test_prefetching_is_bounded(monkeypatch):
    monkeypatch.setattr(batches, "thread_count", lambda: 4)
    source = iter(range(1000))
    squares = map_ahead(lambda value: value**2, source, ahead=5)
    assert [next(squares) for _ in range(3)] == [0, 1, 4]
    assert next(source) == 3 + 5
