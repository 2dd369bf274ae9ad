import pytest

from bier_jax.metrics import threads


def test_nested_calls_finish_all_their_work():
    done = []

    def outer(i):
        threads.for_each(lambda j: done.append((i, j)), range(3))

    threads.for_each(outer, range(2))
    assert sorted(done) == [(i, j) for i in range(2) for j in range(3)]


def test_an_error_reaches_the_caller_and_blas_gets_its_threads_back():
    before = threads.worker_count()
    with pytest.raises(ZeroDivisionError):
        threads.for_each(lambda item: 1 / item, range(4))
    assert threads.worker_count() == before
