"""Reduces an optimizer's gradients: early where it can, and exactly once.

Buckets are sent speculatively during the backward pass. Their results are not used until the ranks
agree, at the end of the pass or in `step()`, on which gradients are due and which buckets must be
resent.
"""

import functools
import operator
import warnings
import weakref
from collections.abc import Collection, Hashable
from numbers import Real
from typing import Any

import torch
from horovod.common import tuning
from horovod.common.collectives import require_same
from horovod.common.constants import URGENT, WAIT_FOLLOWS, WITHOUT_JOINED, YIELDING, Average, Sum
from horovod.common.exceptions import HorovodMismatchError, OperationWithdrawn
from horovod.common.job import Job
from horovod.torch import _gpu
from horovod.torch._internals import current_pass, never_compiled
from horovod.torch._optim import passes
from horovod.torch._optim.agreement import Agreement, Progress, Report, Sent, agree
from horovod.torch._optim.bucket import Bucket
from horovod.torch._optim.checksums import checksum, checksums_on_gpu
from horovod.torch._optim.exchange import Closure, Exchange, OptimizerRegistry
from horovod.torch._optim.gradient import EDITED, LOCAL, Gradient
from horovod.torch._optim.options import Options, parameters_of
from horovod.torch._optim.plan import Plan, cut
from horovod.torch._sparse import start_sparse_allreduce
from horovod.torch.functions import describe_tensor
from horovod.torch.mpi_ops import allreduce_
from torch import Tensor

# Reading a GPU's gradients makes the host wait. So gradients that look unedited, as they do even
# after a write through `.data`, are compared only this often, unless they have ever differed.
_STEPS_BETWEEN_GPU_CHECKS = 100


class Reducer(Exchange):
    def __init__(self, optimizer: torch.optim.Optimizer, options: Options) -> None:
        super().__init__(options)
        self._optimizer = weakref.ref(optimizer)
        self._found: list[Tensor] = []
        self._gradients: dict[Gradient, str] = {}  # In the agreed order, with their names.
        self._plan = Plan("", [], options, tuning.configured())
        self._tuner: tuning.Tuner | None = None
        if tuning.is_on():
            effect = functools.partial(Reducer._effect_of, weakref.proxy(self))
            self._tuner = tuning.Tuner(options.process_set, effect)
        self._steps = 0
        self._has_diverged = False  # The ranks have changed a result in different ways.
        self._has_result = False  # An exchange has made gradients final since the last step,
        self._result_zeroed = False  # and the script has then zeroed them in place.
        # Backward passes that reached any optimizer since the last step or zero_grad(). From the
        # `passes_per_step`-th on, each is reduced. Overcounting costs time, but cannot change a
        # result.
        self._passes = 0
        self._has_arrivals = False  # Since the last exchange.
        self._pass_id = -1
        self._pass_is_open = False
        self._arrivals: dict[Gradient, None] = {}  # In this pass, in order.
        self._full: Bucket | None = None
        self._has_warned = False
        self.find_parameters(optimizer)

    def reset(self) -> None:
        super().reset()
        self._plan.discard()
        self._plan = Plan("", [], self.options, tuning.configured())
        if self._tuner is not None:
            self._tuner.reset()
        self._full = None
        self._steps = 0
        self._has_result = self._has_diverged = False

    def find_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        found = parameters_of(optimizer)
        if len(found) == len(self._found) and all(map(operator.is_, found, self._found)):
            return
        self._found = found
        before = self._gradients
        self._gradients = {Gradient.of(p): name for name, p in self.options.ordered(found)}
        for gradient in before.keys() - self._gradients.keys():
            gradient.disown(self)
        for gradient in self._gradients.keys() - before.keys():
            gradient.claim(self)

    # ---- During the backward pass ----

    def gradient_arrived(self, gradient: Gradient) -> None:
        if self._pass_id != current_pass():
            if not (Job.active and self.options.has_peers()):
                return
            self._open_pass(gradient)
        # A full bucket is sent when the next gradient arrives, after the script's hooks have run.
        if self._full is not None:
            bucket, self._full = self._full, None
            if bucket.can_send_early() and self._passes + 1 >= self.options.passes_per_step:
                with torch.no_grad():
                    bucket.send(URGENT)
        planned = self._plan.bucket_of.get(gradient)
        if planned is not None and _gpu.holds(gradient.parameter):
            planned.note_stream(gradient)
        if gradient not in self._arrivals:
            self._arrivals[gradient] = None
            if planned is not None:
                planned.awaited -= 1
                if planned.awaited == 0:
                    self._full = planned

    def _open_pass(self, first: Gradient) -> None:
        self.registry.follow_epoch()
        if self._has_result and not self._has_arrivals:
            results = [g for g in self._gradients if g is not first and g.keeps_result()]
            self._result_zeroed = bool(results) and all(g.was_zeroed() for g in results)
        self._pass_id = current_pass()
        self._pass_is_open = self._has_arrivals = True
        passes.report_at_end(Reducer._pass_ended, self.registry)

    @staticmethod
    @never_compiled
    def _pass_ended(registries: set[OptimizerRegistry]) -> None:
        by_process_set = [
            [e for e in list(r.members.values()) if isinstance(e, Reducer)] for r in registries
        ]
        # In one order on every rank, whichever process set's gradients came first.
        for reducers in sorted(
            filter(None, by_process_set), key=lambda reducers: reducers[0].options.process_set.ranks
        ):
            for reducer in reducers:
                reducer._passes += 1
            due = [
                r for r in reducers if r._has_arrivals and r._passes >= r.options.passes_per_step
            ]
            try:
                if due:
                    Reducer._finalize(due)
            finally:
                for reducer in reducers:
                    reducer._close_pass()

    @staticmethod
    def _finalize(due: "list[Reducer]") -> None:
        # A rank that has skipped its backward pass never enters this negotiation. Once it blocks on
        # something else, the engine sees the deadlock and withdraws this YIELDING request.
        try:
            agreed = due[0].registry.negotiate(due, "optimizer.backward", YIELDING)
        except OperationWithdrawn as reason:
            due[0]._warn_once(f"another rank skipped this backward pass ({reason})")
            return
        for reducer in agreed:
            if isinstance(reducer, Reducer) and (optimizer := reducer._optimizer()) is not None:
                reducer._exchange(optimizer, claims=False)

    def _close_pass(self) -> None:
        self._pass_id = -1
        self._pass_is_open = False
        self._arrivals = {}
        self._full = None
        for bucket in self._plan.buckets:
            bucket.end_pass()

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"backward() returned with local gradients, because {cause}; step() will reduce "
                "them. To clip or unscale them first, call optimizer.synchronize() on every rank.",
                stacklevel=1,
            )

    # ---- The exchange ----

    def _progress(self) -> Progress:
        if not self._has_result:
            return Progress.NONE
        has_new = self._has_arrivals
        if not self._result_zeroed and any(g.keeps_result() for g in self._gradients):
            return Progress.NONE if has_new else Progress.READY
        return Progress.RESTARTED if has_new else Progress.NONE

    def _report(self, gradients: list[Gradient]) -> Report:
        states = bytearray(len(gradients))
        checksums, sparse_dims = [0] * len(gradients), {}
        on_gpu = {}
        checks_all = self._has_diverged or self._steps % _STEPS_BETWEEN_GPU_CHECKS < 2
        me = weakref.ref(self)
        for index, gradient in enumerate(gradients):
            grad = gradient.parameter.grad
            if grad is None or (gradient.owners[-1] is not me and gradient.owner() is not self):
                continue
            state = states[index] = LOCAL if gradient.arrived else gradient.state(grad)
            if state != LOCAL and not _gpu.holds(grad):
                checksums[index] = checksum(grad, state == EDITED)
            elif state == EDITED or (state != LOCAL and checks_all):
                on_gpu[index] = grad
            if grad.is_sparse and not self.options.sparse_as_dense:
                sparse_dims[index] = grad.sparse_dim()
        for index, value in checksums_on_gpu(on_gpu).items() if on_gpu else ():
            checksums[index] = value
        buckets = bytes(
            Sent.NO if bucket.handle is None else Sent.STALE if bucket.is_stale() else Sent.YES
            for bucket in self._plan.buckets
        )
        arrivals = []
        if not self._arrivals.keys() <= self._plan.bucket_of.keys():
            numbers = {gradient: index for index, gradient in enumerate(gradients)}
            arrivals = [numbers[gradient] for gradient in self._arrivals if gradient in numbers]
        return Report(
            self._steps, self._progress(), bytes(states), checksums, sparse_dims, buckets, arrivals
        )

    def _exchange(self, optimizer: torch.optim.Optimizer, claims: bool) -> None:
        self.find_parameters(optimizer)
        gradients = list(self._gradients)
        me = weakref.ref(self)
        for gradient in gradients if claims else ():
            if gradient.owners[-1] is not me:
                gradient.claim(self)
        with torch.no_grad():
            report = self._report(gradients)
            try:
                agreement = agree(report, self.name, self.options.process_set)
            except HorovodMismatchError:
                self._steps, self._has_result = 0, False  # Raise only once; the script may go on.
                raise
            self._reduce(gradients, agreement)
        weight = self._weight(agreement.active)
        due = {*agreement.dense, *agreement.sparse}
        for index, state in enumerate(report.states if due or EDITED in report.states else ()):
            if state == EDITED or index in due:
                gradients[index].mark_final(weight)
        self._has_result = self._has_result or bool(due)
        self._has_diverged |= agreement.has_diverged
        self._has_arrivals = self._result_zeroed = False

    def _weight(self, active: int) -> float:
        if self.options.op == Average:
            return len(self.options.process_set.ranks) / active
        return 1 / active if self.options.op == Sum else 1

    def _reduce(self, gradients: list[Gradient], agreement: Agreement) -> None:
        # A bucket that any rank has sent must be sent by all, even if its result is then discarded.
        states = list(zip(self._plan.buckets, agreement.buckets, strict=True))
        for bucket, sent in states:
            if sent != Sent.NO and bucket.handle is None:
                bucket.send(WAIT_FOLLOWS)
        for bucket, sent in states:
            if sent == Sent.STALE:
                bucket.discard()

        dense = dict.fromkeys(gradients[index] for index in agreement.dense)
        if dense:
            self._revise_plan(dense, [gradients[index] for index in agreement.arrivals])
        needed = [b for b in self._plan.buckets if not dense.keys().isdisjoint(b.gradients)]
        late = [bucket for bucket in needed if bucket.handle is None]
        try:
            for bucket in late[:-1]:
                bucket.send(WAIT_FOLLOWS)
            # Operations run in order, so earlier buckets read their gradients before this writes.
            if late and late[-1].reduce_in_place(dense):
                needed.remove(late[-1])
            elif late:
                late[-1].send(WAIT_FOLLOWS)
            for bucket in needed:
                bucket.deliver(dense)
        except HorovodMismatchError:
            self._plan.discard()
            self._require_same(self._plan.order)
            raise
        self._plan.discard()
        for index, sparse_dim in agreement.sparse.items():
            self._reduce_sparse(gradients[index], sparse_dim)

    def _require_same(self, gradients: list[Gradient]) -> None:
        items = [describe_tensor(self._gradients.get(g), g.parameter) for g in gradients]
        name = f"{self.name}.parameters"
        require_same(items, self.name, name, self.options.process_set, WITHOUT_JOINED)

    def _revise_plan(self, due: Collection[Gradient], arrivals: list[Gradient]) -> None:
        order = self._plan.revise(due, arrivals)
        trial = self._plan.trial if self._tuner is None else self._tuner.trial
        if order is not None or trial != self._plan.trial:
            order = order or self._plan.order
            self._plan.discard()
            self._require_same(order)
            self._plan = Plan(self.name, order, self.options, trial)

    def _effect_of(self, trial: tuning.Trial) -> Hashable:
        """A key that is equal for trials with the same effect, and is the same on every rank."""
        order = self._plan.order
        on_host = not any(_gpu.holds(gradient.parameter) for gradient in order)
        sizes = tuple(map(len, cut(order, self.options, trial.bucket_bytes)))
        return sizes, trial.hierarchical and on_host

    def _reduce_sparse(self, gradient: Gradient, sparse_dim: int) -> None:
        parameter = gradient.parameter
        if parameter.grad is not None:
            part = gradient.contribution(parameter.grad)
        else:
            indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
            part = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        name = f"{self.name}.sparse"
        options = self.options
        parameter.grad = start_sparse_allreduce(part, name, options.op, options.process_set).wait()

    # ---- Called by the optimizer ----

    @never_compiled
    def synchronize(self, optimizer: torch.optim.Optimizer) -> None:
        self.ensure_number()
        is_window_full = self._passes + 1 >= self.options.passes_per_step
        if self._pass_is_open and is_window_full and current_pass() == -1:
            self._warn_once("the pass raised an error, or this PyTorch did not show where it ended")
        try:
            self._exchange(optimizer, claims=True)
        finally:
            self._passes = 0
            self._close_pass()

    @never_compiled
    def gradients_cleared(self) -> None:
        for gradient in self._gradients:
            gradient.mark_cleared()
        self._has_arrivals = False
        self._passes = 0
        self._close_pass()

    def wrap_closure(self, optimizer: torch.optim.Optimizer, closure: Closure) -> Closure:
        @never_compiled
        def reduce(loss: Any) -> Any:
            self.synchronize(optimizer)
            return self._joint_loss(loss)

        return lambda: reduce(closure())

    def _joint_loss(self, loss: Any) -> Any:
        """Reduces the loss, since a line search needs it to match the reduced gradients."""
        is_scalar = isinstance(loss, Real) or (isinstance(loss, Tensor) and loss.numel() == 1)
        value = float(loss.detach() if isinstance(loss, Tensor) else loss) if is_scalar else 0.0
        joint = torch.tensor(value, dtype=torch.float64, device="cpu")
        op = Sum if self.options.op == Sum else Average
        allreduce_(joint, name=f"{self.name}.loss", op=op, process_set=self.options.process_set)
        if not is_scalar:
            return loss
        return torch.full_like(loss, joint.item()) if isinstance(loss, Tensor) else joint.item()

    @never_compiled
    def _stepped(self) -> None:
        for gradient in self._gradients:
            gradient.mark_stepped()
        self._steps += 1
        self._has_result = False
        self._passes = 0
        if self._tuner is not None:
            self._tuner.stepped(self.name)

    def step(self, optimizer: torch.optim.Optimizer, local_step: Closure) -> Any:
        result = local_step()
        self._stepped()
        return result
