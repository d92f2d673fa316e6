"""Runs items side by side, in their order, until none is left or time is up.

As many run as the cores allow. One at a time has the device's memory, and while that one takes its
times all others are suspended. To wait for their compilers would idle the device for minutes.
"""

import dataclasses
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing import connection

from benchmarks.proof.items import Item, Outcome, Request, Result
from benchmarks.proof.worker import Worker

_TICK_SECONDS = 0.1
_PATIENCE_WITH_THE_DEVICE, _PATIENCE_WHILE_TIMING = 0.5, 0.2
"""Shares of the usual, since a hang there holds up other items too."""
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Limits:
    cores: int
    deadline: float
    """By `time.monotonic`."""
    patience: float
    """The seconds after which one step of an item counts as a hang."""


class Supervisor:
    def __init__(
        self,
        limits: Limits,
        on_result: Callable[[Item, Result], None],
        on_start: Callable[[Item], None] = lambda item: None,
    ) -> None:
        self._limits, self._on_result, self._on_start = limits, on_result, on_start
        self._pending: deque[Item] = deque()
        self._workers: list[Worker] = []
        self._holder: Worker | None = None
        """Of the device."""
        self._is_timing = False

    def run(self, items: Iterable[Item]) -> None:
        """Every item that starts gets a result, also at the deadline or an interrupt."""
        self._pending = deque(items)
        try:
            while (self._pending or self._workers) and time.monotonic() < self._limits.deadline:
                if not self._is_timing:
                    self._start_what_fits()
                    self._grant_requests()
                self._listen()
        finally:
            self._stop_all()

    def _start_what_fits(self) -> None:
        while self._pending:
            busy = sum(worker.item.cores for worker in self._workers)
            if busy and busy + self._pending[0].cores > self._limits.cores:
                return
            self._on_start(self._pending[0])
            self._workers.append(Worker(self._pending.popleft()))

    def _grant_requests(self) -> None:
        if not self._holder:
            self._holder = next((w for w in self._workers if w.request is Request.DEVICE), None)
        if self._holder and self._holder.request:
            if self._holder.request is Request.SILENCE:
                self._begin_timing()
            self._holder.grant()

    def _listen(self) -> None:
        # Even to end another item would disturb a timing, since the driver then frees its memory.
        awake = [self._holder] if self._is_timing else list(self._workers)
        start = time.monotonic()
        connection.wait([worker.connection for worker in awake], _TICK_SECONDS)
        waited = time.monotonic() - start
        for worker in awake:
            worker.seconds_in_step += 0 if worker.request else waited
            patience = self._patience_with(worker)
            match worker.receive():
                case Result() as result:
                    self._end(worker, result)
                case Request.END_OF_SILENCE:
                    self._end_timing()
                case Request() as request:
                    worker.request = request
                case None if worker.seconds_in_step > patience:
                    worker.log_stacks()
                    detail = f"while {worker.step}: no end after {patience:g} s"
                    self._end(worker, Result(Outcome.HUNG, detail))

    def _patience_with(self, worker: Worker) -> float:
        if worker is not self._holder:
            return self._limits.patience
        share = _PATIENCE_WHILE_TIMING if self._is_timing else _PATIENCE_WITH_THE_DEVICE
        return share * self._limits.patience

    def _begin_timing(self) -> None:
        self._is_timing = True
        others = [worker for worker in self._workers if worker is not self._holder]
        for worker in others:
            worker.suspend()
        for worker in others:
            worker.wait_until_suspended()

    def _end_timing(self) -> None:
        self._is_timing = False
        for worker in self._workers:
            worker.resume()

    def _end(self, worker: Worker, result: Result) -> None:
        self._workers.remove(worker)
        item, result = worker.item, worker.end(result)
        if worker is self._holder:
            self._holder = None
            self._end_timing()
        could_share = item.cores < self._limits.cores
        if could_share and result.outcome.is_failure and _ran_out_of_memory(result):
            # The others may have had the memory. With every core, it runs alone.
            self._pending.appendleft(dataclasses.replace(item, cores=self._limits.cores))
            result = Result(Outcome.STOPPED, "out of memory; it will run again, alone")
        self._on_result(item, result)

    def _stop_all(self) -> None:
        workers, self._workers = self._workers, []
        self._holder, self._is_timing = None, False
        for worker in workers:
            worker.kill()
        for worker in workers:
            step = "waiting for the device" if worker.request else worker.step
            self._on_result(worker.item, worker.end(Result(Outcome.STOPPED, f"while {step}")))


def _ran_out_of_memory(result: Result) -> bool:
    return bool(_OUT_OF_MEMORY.search(result.detail) or _OUT_OF_MEMORY.search(result.log))
