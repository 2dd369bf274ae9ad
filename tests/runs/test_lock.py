"""The lock on a disk, and the lease on a mock bucket whose writes take 50 ms."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from etils import epath

from bier_jax import UserError
from bier_jax.runs import lock

FOLDER = epath.Path("gs://bucket/run")


class Bucket:
    def __init__(self):
        self.objects, self.faults, self.atomic = {}, [], threading.Lock()

    def find(self, root):
        return list(self.objects)

    def cat_file(self, path):
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path]

    def pipe_file(self, path, value, mode="overwrite"):
        time.sleep(0.05)
        if self.faults:
            self.faults.pop()()
        with self.atomic:
            if mode == "create" and path in self.objects:
                raise FileExistsError(path)
            self.objects[path] = value


@pytest.fixture
def bucket(monkeypatch):
    store = Bucket()
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (store, "leases"))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2.4)
    return store


def reset():
    raise ConnectionResetError


def work_until_stopped():
    for _ in range(3000):
        time.sleep(0.01)


def test_a_folder_on_disk_has_one_holder_at_a_time(tmp_path):
    folder = epath.Path(tmp_path / "run")
    for _ in range(2):
        with lock.exclusive(folder), pytest.raises(UserError, match=r"process \d+"):
            lock.exclusive(folder).__enter__()


def test_one_of_the_runs_that_wait_on_a_dead_lease_enters(bucket):
    bucket.objects["leases/9"] = b'{"run": "dead"}'
    all_tried = threading.Barrier(3, timeout=60)

    def enters(_):
        try:
            with lock.exclusive(FOLDER):
                all_tried.wait()
                return True
        except UserError:
            all_tried.wait()
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(enters, range(3))) == [False, False, True]


def test_a_lease_outlives_a_failed_renewal_and_is_free_once_released(bucket, caplog):
    with lock.exclusive(FOLDER):
        bucket.faults.append(reset)
        with pytest.raises(UserError, match=r"Another run \(process \d+"):
            lock.exclusive(FOLDER).__enter__()
    assert not bucket.faults
    caplog.set_level("INFO", "bier_jax")
    caplog.clear()
    with lock.exclusive(FOLDER):
        assert "Waiting" not in caplog.text


def test_a_holder_stops_when_another_run_has_taken_over(bucket):
    with pytest.raises(UserError, match="the next"), lock.exclusive(FOLDER):
        bucket.objects["leases/2"] = b'{"run": "the next"}'
        work_until_stopped()
    assert bucket.objects["leases/2"] == b'{"run": "the next"}'


def test_a_holder_stops_when_its_renewal_hangs(bucket):
    answered = threading.Event()
    with pytest.raises(ConnectionError, match="renew"), lock.exclusive(FOLDER):
        bucket.faults.append(answered.wait)
        work_until_stopped()
    answered.set()
