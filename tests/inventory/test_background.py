import os
import threading
from concurrent.futures import ThreadPoolExecutor

from espalier.versions.background import in_background


def test_a_caller_has_one_thread_of_low_priority_which_ends_with_it():
    def call_twice():
        return [in_background(lambda: (threading.current_thread(), os.nice(0))) for _ in range(2)]

    with ThreadPoolExecutor(1) as caller:
        (thread, niceness), (again, _) = caller.submit(call_twice).result()
        assert thread is again and niceness > caller.submit(os.nice, 0).result()
        assert thread is not call_twice()[0][0]
    thread.join(60)
    assert not thread.is_alive()
