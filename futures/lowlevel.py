"""All that a subclass of `Future`, a listener or a scheduler may use. None of it is public.

The members are those of `FutureBase`, which documents each. A future takes no lock, so it can be
completed from a finalizer or a signal handler, and busy threads never queue up on it.

**Claiming.** Whoever deletes the `unclaimed` slot is the one completer. Every `settle_` method does
that, and returns whether it won.

**Settling** stores `settled_value` and `fence`, and `settle_state` last, so a reader that sees the
state sees the rest. It calls no listener. A value that a device is still writing to host memory is
withheld: the future is claimed, stays pending, and announces itself later.

**Announcing** calls the listeners: `future.announce(future.settle_value(value, None))`. It may be
repeated, so code that Ctrl-C can cut short calls `announce(True)` on its way out.

**Listeners** are the keys of `done_listeners`. Whoever pops one owns its call, so a pop also
withdraws it. A registrant adds its entry first and reads the state second, and the completer does
the reverse, so at least one sees the other. `add_listener` and `listen_if_pending` keep that order.
`on_done` must not raise. If it settles another future, it returns that one and does not announce
it, which is why no chain overflows the stack.

**Hooks** are what a subclass overrides. `on_abandon` stops its work after a cancel.
`source_futures`, `candidate_futures` and `awaited` say what it waits for, which is how deadlocks
are found and work is expedited or promoted. Any thread may call a hook at any time, so none may
block.

**An early end,** by a cancel or a fault, may leave code running. `has_running_code` and
`code_delegate` say so, and `endings.py` follows them. A listener that only keeps count is a waiter:
any other is taken to have dealt with a failure, which a group then does not raise.

**A scheduler** sets `local.thread.work` and the future's `runner_thread` while it runs its code.
It sets `local.thread.workers` on its own threads, so that one that blocks is replaced.

No member is named by an everyday word, such as `status`, which a user's subclass may well set.
"""

# mypy: implicit-reexport
# ruff: noqa: F401

from anabranch.futures.adapters import is_foreign_future
from anabranch.futures.base import (
    CANCELLED,
    FAILED,
    PENDING,
    SUCCEEDED,
    FutureBase,
    claim_slot,
    withheld,
)
from anabranch.futures.blocking import ThreadWaiter, block
from anabranch.futures.contexts import callers_loop, context_for_work, context_on, home_loop
from anabranch.futures.coroutines import CoroutineEnd, CoroutineFuture
from anabranch.futures.dependencies import (
    Graph,
    awaited_until_end,
    cycles_in,
    expedite,
    needs,
    wait_graph,
)
from anabranch.futures.dispatch import (
    Listener,
    Process,
    ThreadState,
    Waiter,
    coroutine_work,
    end_without_callbacks,
    local,
)
from anabranch.futures.endings import (
    cancel_together,
    end_callbacks,
    is_ended,
    late_failures,
    note_end,
)
from anabranch.futures.errors import Misuse
from anabranch.futures.failure import Failure, drop_internal_frames, failure_of_device
from anabranch.futures.links import follow
from anabranch.futures.loops import (
    Loop,
    call_soon,
    is_asyncio,
    running_loop,
    until_done,
    wait_shielded,
)
from anabranch.futures.placement import may_be_filling
from anabranch.futures.priorities import (
    current_priority,
    pass_priority_on,
    priorities_in_use,
    promote,
)
from anabranch.futures.signals import ChangeSignal, GuaranteedFuture, completion_of, ready
from anabranch.futures.spare_loops import start_asyncio_loop
from anabranch.futures.stepping import discard
from anabranch.futures.timers import seconds_to_timer, timer_setter, timers_rung
from anabranch.futures.unchecked import Unchecked
