"""Threads that run a list of kernels in one compiled call.

A task is a kernel and a number of independent items. Each thread starts on its own share, so that it
reads memory in order, and then takes what is left of the others'. A task ends when its items are
done, not when all threads have arrived, so a thread that the system has put aside holds nobody up
for longer than one item.
"""

import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from logitline_worker.backends.cpu.host import IS_ARM, IS_X86
from logitline_worker.backends.cpu.memory import CACHE_LINE, address, allocate
from logitline_worker.backends.cpu.simd import (
    I32,
    Pointer,
    call,
    call_llvm,
    inline,
    instruction,
    int64,
    int64s,
    routine,
)

# A task is a row of five integers: kernel(job, rows, item, scratch) runs for count[0] * factor items.
_KERNEL, _JOB, _ROWS, _COUNT, _FACTOR = range(5)
TASK_FIELDS = 5

# Integers between two counters. Apple's cache lines have 128 bytes, and Intel fetches its own in pairs.
_LINE = 2 * CACHE_LINE // 8
# The board that the threads share. The epoch is odd while a run is open.
_EPOCH, _TASKS, _TASK_COUNT, _COUNTERS, _THREADS, _SCRATCH, _SCRATCH_BYTES, _HELPING = range(8)
_PAUSES_BEFORE_YIELD = 200
# About half a millisecond: longer than the Python between two steps, so a helper sleeps only when idle.
_YIELDS_BEFORE_SLEEP = 2000

LEAD_SIGNATURE = "void(int64, int64, int64)"
HELP_SIGNATURE = "void(int64, int64)"


@instruction
def _atomic_read(context: Any, place: Any) -> Any:
    return types.int64(place), lambda _, builder, __, values: builder.load_atomic(values[0], "seq_cst", 8)


@instruction
def _atomic_add(context: Any, place: Any, amount: Any) -> Any:
    """Returns the value before."""
    return types.int64(place, types.int64), lambda _, builder, __, values: builder.atomic_rmw(
        "add", *values, "seq_cst"
    )


@instruction
def _pause(context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:  # whose own hint, YIELD, takes no time at all
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))

    return types.void(), emit


@instruction
def _yield_core(context: Any) -> Any:
    return types.int32(), lambda _, builder, __, values: call_llvm(builder, "sched_yield", I32)


@inline
def _wait_for(place: Pointer, value: int) -> None:
    pauses = 0
    while _atomic_read(place) != value:
        pauses += 1
        if pauses < _PAUSES_BEFORE_YIELD:
            _pause()
        else:
            _yield_core()


@routine
def _work(board: Pointer, me: int) -> None:
    threads, scratch = board[_THREADS], board[_SCRATCH] + me * board[_SCRATCH_BYTES]
    for index in range(board[_TASK_COUNT]):
        task = int64s(board[_TASKS]) + index * TASK_FIELDS
        items = int64s(task[_COUNT])[0] * task[_FACTOR]
        # One cache line counts finished items, and one for each thread the items taken from its share.
        finished = int64s(board[_COUNTERS]) + index * (threads + 1) * _LINE
        mine = 0
        for turn in range(threads):
            owner = (me + turn) % threads
            first, end = items * owner // threads, items * (owner + 1) // threads
            taken = finished + (owner + 1) * _LINE
            while first + _atomic_read(taken) < end:
                item = first + _atomic_add(taken, 1)
                if item < end:
                    call(task[_KERNEL], (task[_JOB], task[_ROWS], item, scratch))
                    mine += 1
        if mine:
            _atomic_add(finished, mine)
        _wait_for(finished, items)


def lead(board_address: int, tasks: int, count: int) -> None:
    board = int64s(board_address)
    board[_TASKS], board[_TASK_COUNT] = tasks, count
    for line in range(count * (board[_THREADS] + 1)):
        int64s(board[_COUNTERS])[line * _LINE] = 0
    _atomic_add(board + _EPOCH, 1)
    _work(board, int64(0))
    _atomic_add(board + _EPOCH, 1)
    _wait_for(board + _HELPING, 0)


def help_out(board_address: int, me: int) -> None:
    """Join every run that opens, and return once none has for a while."""
    board = int64s(board_address)
    joined = idle = 0
    while idle < _YIELDS_BEFORE_SLEEP:
        epoch = _atomic_read(board + _EPOCH)
        if epoch % 2 == 0 or epoch == joined:
            idle += 1
            _yield_core()
            continue
        _atomic_add(board + _HELPING, 1)
        # Had the run closed meanwhile, its counters might already be the next one's.
        if _atomic_read(board + _EPOCH) == epoch:
            _work(board, me)
        _atomic_add(board + _HELPING, -1)
        joined, idle = epoch, 0


class Team:
    """`run` must be called from one thread at a time, which works along."""

    def __init__(self, threads: int, compiled_lead: Any, compiled_help: Any) -> None:
        self._threads = threads
        self._lead, self._help = compiled_lead, compiled_help
        self._board = allocate((_LINE,), np.int64)
        self._board[_THREADS] = threads
        self._board_address = address(self._board)
        self._counters = self._scratch = allocate((0, 0), np.int64)
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        for me, alarm in enumerate(self._alarms, 1):
            threading.Thread(target=self._stand_by, args=(me, alarm), name="kernels", daemon=True).start()

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much room of its own."""
        if floats > self._scratch.shape[1]:
            self._scratch = allocate((self._threads, floats + -floats % CACHE_LINE), np.float32)
            self._board[_SCRATCH], self._board[_SCRATCH_BYTES] = (
                address(self._scratch),
                self._scratch.strides[0],
            )

    def run(self, tasks: NDArray[np.int64]) -> None:
        if len(tasks) > len(self._counters):
            self._counters = allocate((len(tasks), (self._threads + 1) * _LINE), np.int64)
            self._board[_COUNTERS] = address(self._counters)
        for alarm in self._alarms:
            alarm.set()
        self._lead(self._board_address, address(tasks), len(tasks))

    def _stand_by(self, me: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            self._help(self._board_address, me)
