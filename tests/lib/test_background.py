import threading

import pytest

from stillhouse.background import ahead, parallel, prefetch


def test_work_starts_before_it_is_asked_for_and_stays_bounded():
    taken, started = [], threading.Event()

    def items():
        for item in range(100):
            taken.append(item)
            yield item

    results = ahead(lambda item: started.set() or item, items(), depth=2)
    assert started.wait(10)
    assert next(results) == 0
    assert len(taken) == 3
    assert list(results) == list(range(1, 100))


def test_order_is_kept_and_errors_arrive_in_place():
    results = parallel(lambda item: 12 // (3 - item), range(6))
    assert [next(results) for _ in range(3)] == [4, 6, 12]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(prefetch(range(5))) == list(range(5))
