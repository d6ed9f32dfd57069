"""A bucket: gradients that are reduced in one operation.

The engine reads the gradients in place and writes the result into the bucket's memory, so `.grad`
keeps this rank's own values until `deliver()`. So a bucket can be resent or discarded at any time.
A bucket sent after the ranks have agreed needs neither, and may be reduced in place.
"""

import contextlib
from collections.abc import Container
from typing import Any

import torch
from horovod.common import _core
from horovod.common._core import Handle
from horovod.common.constants import ALLREDUCE, WAIT_FOLLOWS
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet
from horovod.torch import _gpu
from horovod.torch._internals import copy_all, current_stream, mark_written, version_of
from horovod.torch._optim.gradient import Gradient
from horovod.torch._optim.options import Options
from horovod.torch._optim.results import GpuResults, HostResults, blank_like
from horovod.torch._submit import Tensors, start, submit
from horovod.torch.compression import NoneCompressor
from torch import Tensor


class Bucket:
    def __init__(self, name: str, gradients: list[Gradient], options: Options, flags: int) -> None:
        self.name = name
        self.gradients = gradients
        self.awaited = len(gradients)  # How many have yet to arrive in this pass.
        self.handle: Handle | None = None
        self._options = options
        self._flags = flags  # For each of its requests.
        self._parameters = [gradient.parameter for gradient in gradients]
        self._memory: HostResults | GpuResults | None = None
        self._lends = True
        size = sum(parameter.numel() * parameter.element_size() for parameter in self._parameters)
        # A complex gradient may be lazily conjugated.
        self._can_go_in_place = size <= _core.parse_setting("HOROVOD_FUSION_THRESHOLD") and not any(
            parameter.is_complex() for parameter in self._parameters
        )
        self._has_odd_tensors = False
        self._sent: list[tuple[Tensor | None, int]] = []  # Each `.grad` and its version, as sent.
        self._contexts: list[Any] = []
        # The GPUs and streams of this pass's gradients.
        self._streams: set[tuple[int, int]] = set()

    def note_stream(self, gradient: Gradient) -> None:
        gpu = _gpu.index_of(gradient.parameter)
        self._streams.add((gpu, current_stream(gpu)))

    def can_send_early(self) -> bool:
        """A transfer waits only for the current streams; autograd syncs the others at its end."""
        return self.handle is None and all(current_stream(gpu) == s for gpu, s in self._streams)

    def send(self, flags: int) -> None:
        flags |= self._flags
        self._sent = []
        parts: list[Tensor | None] = []
        for gradient in self.gradients:
            part = grad = gradient.parameter.grad
            self._sent.append((grad, 0 if grad is None else version_of(grad)))
            if grad is not None:
                part = gradient.contribution(grad)
                if grad.is_sparse or grad.is_conj() or grad.is_neg():
                    self._has_odd_tensors = True
                    part = part.detach().to_dense().resolve_conj().resolve_neg()
            parts.append(part)
        if self._options.compression is not NoneCompressor:
            self._send_compressed(parts, flags)
            return
        if self._memory is not None and self._memory.is_lent():
            # The script keeps its gradients between steps, so leave it this block and stop lending.
            self._memory = None
            self._lends = False
        try:
            self._send_plain(parts, flags)
        except ValueError:
            self._memory = None  # The model may have been cast, moved or resized since it was made.
            self._send_plain(parts, flags)

    def reduce_in_place(self, due: Container[Gradient]) -> bool:
        """Reduces the gradients with no copy if all are new and plain; else returns False.

        Use it for at most one bucket of an exchange, before any other is delivered. The bucket must
        fit in one transfer: autograd may give two parameters the same memory, which two transfers
        would reduce twice.
        """
        if not self._can_go_in_place or self._options.compression is not NoneCompressor:
            return False
        grads = []
        for gradient in self.gradients:
            grad = gradient.parameter.grad
            if grad is None or not gradient.arrived or gradient not in due or grad.is_neg():
                return False
            if _gpu.holds(grad):  # On a GPU, in place costs an extra unpacking.
                return False
            grads.append(grad)
        tensors = tuple(grads)
        try:
            flags = WAIT_FOLLOWS | self._flags
            handle = submit(ALLREDUCE, tensors, tensors, *self._arguments(), flags, None, None)
        except ValueError:  # A gradient is sparse, or expanded.
            return False
        mark_written(tensors)
        handle.wait()
        return True

    def _arguments(self) -> tuple[str, ProcessSet, int, float, float]:
        options = self._options
        factor = options.predivide_factor
        return self.name, options.process_set, options.op, 1 / factor, factor

    def _send_plain(self, parts: list[Tensor | None], flags: int) -> None:
        if self._memory is None:
            on_gpu = any(map(_gpu.holds, self._parameters))
            self._memory = (GpuResults if on_gpu else HostResults)(self._parameters)
        slots = self._memory.take_slots()
        inputs = tuple(
            slot.zero_() if part is None else part for part, slot in zip(parts, slots, strict=True)
        )
        keep = [part.untyped_storage() for part in inputs]
        self.handle = submit(ALLREDUCE, inputs, slots, *self._arguments(), flags, keep, None)

    def _send_compressed(self, parts: list[Tensor | None], flags: int) -> None:
        pairs = [
            self._options.compression.compress(
                torch.zeros_like(blank_like(parameter), device=parameter.device)
                if part is None
                else part.detach()
            )
            for part, parameter in zip(parts, self._parameters, strict=True)
        ]
        self._contexts = [context for _, context in pairs]
        inputs = tuple(compressed for compressed, _ in pairs)
        self.handle = start(ALLREDUCE, inputs, *self._arguments(), flags=flags)

    def end_pass(self) -> None:
        self.awaited = len(self.gradients)
        self._streams.clear()
        self._sent = []  # The script may now change the gradients in ways that leave no trace.

    def is_stale(self) -> bool:
        """Whether a gradient may have changed since it was sent."""
        return not self._sent or any(
            parameter.grad is not grad or (grad is not None and version_of(grad) != version)
            for parameter, (grad, version) in zip(self._parameters, self._sent, strict=True)
        )

    def _wait(self) -> Tensors:
        assert self.handle is not None
        try:
            results: Tensors = self.handle.wait()
        except HorovodInternalError:
            self.handle, self._sent = None, []
            raise
        self.handle, self._sent = None, []
        return results

    def discard(self) -> None:
        """Waits for the result, if one is coming, and drops it."""
        if self.handle is not None:
            with contextlib.suppress(HorovodInternalError):
                self._wait()

    def deliver(self, due: Container[Gradient]) -> None:
        """Waits for the results, and puts those that are `due` in `.grad`."""
        results = self._wait()
        contexts, self._contexts = self._contexts, []
        targets, sources = [], []
        lender = self._memory if self._lends else None
        for index, gradient in enumerate(self.gradients):
            if gradient not in due:
                continue
            result = results[index]
            if contexts:
                result = self._options.compression.decompress(result, contexts[index])
            parameter = gradient.parameter
            grad = parameter.grad
            if grad is None or grad.is_sparse:
                blank = blank_like(parameter)
                grad = parameter.grad = torch.empty_like(blank, device=parameter.device)
            # Only a tensor that autograd has just made is replaced: the script may hold any other.
            elif (
                lender
                and gradient.arrived
                and not version_of(grad)
                and not grad.requires_grad
                and grad.stride() == result.stride()
                and (loan := lender.lend(index, result)) is not None
            ):
                parameter.grad = loan
                continue
            if self._has_odd_tensors:
                grad.copy_(result)
            else:
                targets.append(grad)
                sources.append(result)
        copy_all(targets, sources)
