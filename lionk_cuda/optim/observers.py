"""Leaves out torch's wrapper of `step` while it has nothing to do.

The wrapper runs the step hooks and opens a profiler range. With no profiler running, that range
still takes a tenth of a step's host time. torch has no public way to ask for either kind of
observer, so its private names are confined to this file.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import profiler
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

Arguments = ParamSpec("Arguments")
Loss = TypeVar("Loss")


def wrapped_while_observed(func: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
    """In place of `Optimizer.profile_hook_step`. `func` is a class's `step`."""
    wrapped = Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def step(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Loss:
        optimizer: Any = args[0]
        is_observed = (
            torch.compiler.is_compiling()  # compiled code would not ask again
            or args[1:]  # a closure can register a hook
            or kwargs
            or profiler._is_profiler_enabled  # on any thread
            or torch.autograd._profiler_enabled()  # of any kind, on this thread
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        return (wrapped if is_observed else func)(*args, **kwargs)

    return step
