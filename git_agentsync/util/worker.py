"""A second thread, which encrypts or decrypts while the first reads or writes a store."""

from collections import deque
from collections.abc import Callable
lazy from concurrent.futures import Future, ThreadPoolExecutor


class Worker[T]:
    """Runs jobs sequentially on one thread, and returns their results in submission order."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._results: deque[Future[T]] = deque()

    def __len__(self) -> int:
        return len(self._results)

    def submit(self, job: Callable[[], T]) -> None:
        self._results.append(self._executor.submit(job))

    def pop_result(self) -> T:
        """Wait for the oldest job, and return its result or raise its error."""
        return self._results.popleft().result()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
