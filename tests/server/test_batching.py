import asyncio
import threading

from bier_jax.server.batching import Batcher


def test_what_waits_runs_together_and_a_failed_or_cancelled_item_stops_no_later_one():
    batches, started, go = [], threading.Event(), threading.Event()

    def inverses(items):
        batches.append(items)
        started.set()
        go.wait()
        return [1 / item for item in items]

    async def ask():
        batcher = Batcher(inverses, size=4)
        first = asyncio.ensure_future(batcher(0))
        await asyncio.to_thread(started.wait)
        others = [asyncio.ensure_future(batcher(item)) for item in range(1, 9)]
        await asyncio.sleep(0)
        others[0].cancel()
        await asyncio.wait(others[:1])
        go.set()
        return await asyncio.gather(first, *others[1:], return_exceptions=True)

    failure, *results = asyncio.run(ask())
    assert isinstance(failure, ZeroDivisionError)
    assert results == [1 / item for item in range(2, 9)]
    assert batches == [[0], [2, 3, 4, 5], [6, 7], [8]]
