"""The Lion-K optimizer: its options and groups. step/stepper.py takes the steps."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lionk_cuda import distributed
from lionk_cuda.backends.batching import DEFAULT_WORKSPACE_BYTES
from lionk_cuda.core import directions
from lionk_cuda.core.checks import frozen, number, rate
from lionk_cuda.core.options import Coefficients, Rule, Split
from lionk_cuda.newton_schulz.schedules import ScheduleLike
from lionk_cuda.optim import checkpoint, groups, lazy_state, observers
from lionk_cuda.optim.memo import GroupMemo
from lionk_cuda.optim.summary import Reason, summary
from lionk_cuda.step.group import Group
from lionk_cuda.step.placement import LocalPlacement, Placement
from lionk_cuda.step.stepper import Stepper

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_rule_options = operator.itemgetter(*Rule._fields)


class LionK(Optimizer):
    """Lion-K, with momentum bp, Nesterov coefficient bn and a convex function K::

        M  <- bp * M - (1 - bp) * g
        M~ =  bn * M - (1 - bn) * g
        X  <- X + lr * (gradK(M~) - weight_decay * X)

    Every option down to `capturable` can also be set for each group.

    Args:
        params: parameters, named parameters or groups.
        lr: the step size, a number or a tensor of one element.
        momentum: bp.
        nesterov: bn is bp if true, and 1 if false.
        weight_decay: decoupled from gradK and from its shape scale.
        direction: gradK. "msign" (Muon), "sign" (Lion), "identity" (Nesterov or heavy ball),
            "clip", "tanh", "soft_sign", "row_norm", "adamw", or a function of M~.
        nesterov_beta: bn, in place of `nesterov`.
        schedule: how msign is approximated: a name, or (a, b, c) for each polynomial.
        adjust_lr_fn: the shape scale: "original", "match_rms_adamw" or "spectral_unclamped".
        eps: the least norm that msign and row_norm divide by, or AdamW's eps.
        threshold: the corner of "clip", "tanh" and "soft_sign".
        cautious: decay only the weights that the direction already moves toward zero.
        normuon: divide each row of msign's result by its running RMS.
        beta2: the decay of AdamW's or NorMuon's second moment.
        matrix: how a tensor of more than two axes becomes matrices.
        transposed: the matrix is stored as inputs x outputs.
        split: a number of equal parts, or their sizes, that msign takes one by one. A list of
            equal lists of sizes means that the parts are interleaved.
        split_dim: 0 splits the outputs, and 1 the inputs.
        momentum_dtype: by default fp32.
        residual: keep 16 more bits of each 16-bit weight.
        backend: "auto", "cuda" or "torch".
        kernel: the product kernel, or one tile of it.
        capturable: allow CUDA graph capture.
        fused_unscale: leave GradScaler's unscaling and skipping to the kernels. By default, only
            if `capturable`.
        skip_nonfinite: skip the whole step if any gradient holds a NaN or an infinity.
        workspace_bytes: the most memory that msign borrows, unless one matrix needs more.
        process_group: ranks that hold the same plain tensors, as under DDP, and are to share the
            msign work. DTensors need none.
    """

    # By name, why `for_model` gave each parameter its rule. They are in no checkpoint.
    _reasons: Mapping[str, Reason] = MappingProxyType({})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float | Tensor = 0.0,
        direction: str | Callable[[Tensor], Tensor] = "msign",
        nesterov_beta: float | None = None,
        *,
        schedule: ScheduleLike = "polar_express",
        adjust_lr_fn: str | None = None,
        eps: float | None = None,
        threshold: float | None = None,
        cautious: bool = False,
        normuon: bool = False,
        beta2: float | None = None,
        matrix: Literal["flatten", "batch"] | None = None,
        transposed: bool = False,
        split: Split = None,
        split_dim: int = 0,
        momentum_dtype: torch.dtype | None = None,
        residual: bool = True,
        backend: str = "auto",
        kernel: str = "auto",
        capturable: bool = False,
        fused_unscale: bool | None = None,
        skip_nonfinite: bool = False,
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        process_group: "ProcessGroup | None" = None,
        **misspelt: NoReturn,
    ) -> None:
        self._set_up(locals())

    def _set_up(self, arguments: dict[str, Any]) -> None:
        """Takes a constructor's arguments by name. Most become the groups' defaults."""
        defaults = dict(arguments)
        del defaults["self"]
        params, misspelt = defaults.pop("params"), defaults.pop("misspelt")
        if misspelt:
            raise TypeError(
                f"{type(self).__name__} has no option {min(misspelt)!r}; it has {sorted(defaults)}"
            )
        self._fused_unscale = defaults.pop("fused_unscale")
        self._stepper = Stepper(
            distributed.placement_for(LocalPlacement(), (), defaults.pop("process_group")),
            int(number("workspace_bytes", defaults.pop("workspace_bytes"))),
            defaults.pop("skip_nonfinite"),
        )
        super().__init__(params, defaults)
        self.state = lazy_state.LazyState(self._complete_state)

    # ---- What a preset overrides: the meaning of its group's keys ----

    def _rule(self, group: dict[str, Any]) -> Rule:
        options = _rule_options(group)
        if isinstance(group["schedule"], str) and group["split"] is None:
            return Rule._make(options)
        return Rule._make(map(frozen, options))

    def _check_momentum(self, group: dict[str, Any]) -> None:
        bp = number("momentum", group["momentum"], 1.0)
        if group["nesterov"] not in (True, False):
            raise ValueError("nesterov must be True or False: give a coefficient as nesterov_beta")
        if (bn := group["nesterov_beta"]) is not None and _is_lion_k(group):
            bn_bp = bp * number("nesterov_beta", bn)
            number("nesterov_beta * momentum", bn_bp, 1.0, inclusive=True)

    def _momentum(self, group: dict[str, Any]) -> tuple[float, float]:
        """bp and bn * bp: the old momentum's share in the new momentum, and in M~."""
        bp, bn = float(group["momentum"]), group["nesterov_beta"]
        if not _is_lion_k(group):
            return bp, bp
        if bn is None:
            bn = bp if group["nesterov"] else 1.0
        return bp, float(bn) * bp

    def _weight_decay(self, group: dict[str, Any]) -> float | Tensor:
        return rate("weight_decay", group["weight_decay"])

    # ---- Groups ----

    def _group(self, index: int, group: dict[str, Any], rule: Rule | None = None) -> Group:
        names = group.get("param_names", ())
        return Group(index, group["params"], names, rule or self._rule(group), group["capturable"])

    def _groups(self) -> list[Group]:
        return list(itertools.starmap(self._group, enumerate(self.param_groups)))

    def _check_numbers(self, group: dict[str, Any]) -> None:
        """Only a constructor and a step do this: a scheduler may end on a value that none uses."""
        traits, threshold = directions.look_up(group["direction"]), group["threshold"]
        self._check_momentum(group)
        if group["cautious"] not in (True, False):
            raise ValueError(f"cautious must be True or False; got {group['cautious']!r}")
        if group["eps"] is not None:
            number("eps", group["eps"])
        if group["beta2"] is not None:
            number("beta2", group["beta2"], 1.0)
        if threshold is None and traits.threshold is None:
            raise ValueError(
                f"direction={group['direction']!r} needs a threshold on the scale of the gradient"
            )
        is_zero = threshold is not None and number("threshold", threshold) == 0
        if is_zero and traits.divides_by_threshold:
            raise ValueError("threshold must be above 0: its limit is direction='sign'")

    def _coefficients(self, group: dict[str, Any]) -> Coefficients:
        traits = directions.look_up(group["direction"])
        eps, threshold, beta2 = group["eps"], group["threshold"], group["beta2"]
        return Coefficients.of(
            rate("lr", group["lr"]),
            self._weight_decay(group),
            *self._momentum(group),
            group["cautious"],
            traits.eps if eps is None else float(eps),
            (traits.threshold or 0.0) if threshold is None else float(threshold),
            traits.beta2 if beta2 is None else float(beta2),
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            groups.fill_adamw(param_group, self.defaults)
            groups.check_keys(param_group, self.defaults)
            if not isinstance(params := param_group["params"], Tensor | set):
                param_group["params"] = list(params)
                groups.check_no_duplicate(param_group["params"], len(self.param_groups))
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # until it has passed the checks
        number("lr", group["lr"])
        number("weight_decay", group["weight_decay"])
        self._check_numbers(group)
        read = self._group(len(self.param_groups), group)
        read.rule.check()
        placement = self._placement(read.params)
        for index, weight in lazy_state.trainable(read):
            with read.naming(index):
                placement.examine(weight, read.rule)

        self._stepper.given_shapes.add(read.params)
        group.update(checkpoint.bookkeeping(skipped_steps=0))
        self.param_groups.append(self._watched(read.number, group))
        if group["capturable"] if self._fused_unscale is None else self._fused_unscale:
            self._step_supports_amp_scaling = True  # GradScaler looks for this

    def _watched(self, index: int, group: dict[str, Any]) -> dict[str, Any]:
        unwatched = group["capturable"] and not isinstance(group, groups.WatchedGroup)
        return groups.WatchedGroup(group, index, self._upload) if unwatched else group

    def _upload(self, group: groups.WatchedGroup) -> None:
        if (index := group.index_in(self.param_groups)) is not None:
            self._stepper.upload(index, self._coefficients(group))

    def summary(self) -> str:
        """A table of each parameter's rule and its reason, matrices, shape scale and memory."""
        coefficients = list(map(self._coefficients, self.param_groups))
        return summary(self._groups(), coefficients, self._reasons)

    # ---- Steps ----

    def _placement(self, added: Sequence[Tensor] | None = None) -> Placement:
        """A framework may have swapped sharded parameters into the groups since they were added."""
        listed = itertools.chain.from_iterable(group["params"] for group in self.param_groups)
        stepper = self._stepper
        stepper.placement = distributed.placement_for(
            stepper.placement, listed if added is None else added
        )
        return stepper.placement

    profile_hook_step = staticmethod(observers.wrapped_while_observed)  # torch wraps `step` in it

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.is_inference_mode_enabled():  # switching the mode is slow enough to ask first
            with torch.inference_mode(False):  # what a step allocates outlives it
                self._step_groups()
        else:
            self._step_groups()
        return loss

    def _step_groups(self) -> None:
        read_groups, coefficients = [], []
        for index, group in enumerate(self.param_groups):
            rule, after_lr = self._memo.reading(index, group, self._read_all_but_lr)
            read_groups.append(self._group(index, group, rule))
            coefficients.append(Coefficients(rate("lr", group["lr"]), *after_lr))
        with torch.set_grad_enabled(False):
            self._stepper.step(
                read_groups,
                coefficients,
                self.state,
                getattr(self, "grad_scale", None),  # GradScaler sets these two for one call
                getattr(self, "found_inf", None),
                distributed.placement_for,
            )

    @functools.cached_property
    def _memo(self) -> GroupMemo[tuple[Rule, tuple[Any, ...]]]:
        return GroupMemo()

    def _read_all_but_lr(self, group: dict[str, Any]) -> tuple[Rule, tuple[Any, ...]]:
        self._check_numbers(group)
        return self._rule(group), self._coefficients(group)[1:]

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped by `skip_nonfinite`, or because the ranks disagreed.
        Reading it waits for the device."""
        return int(self._stepper.skipped)

    # ---- Checkpoints ----

    def _complete_state(self) -> None:
        placement = self._placement()
        for index, group in enumerate(self.param_groups):
            with contextlib.suppress(ValueError, TypeError):  # only a step needs a valid rule
                lazy_state.complete(self.state, placement, self._group(index, group))

    def state_dict(self) -> dict[str, Any]:
        """Has state for every trainable parameter, since torch.distributed.checkpoint loads only
        the keys that it finds here."""
        self._complete_state()
        return checkpoint.save(self, super().state_dict)

    @torch.compiler.disable
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks the whole checkpoint first, then copies it into the state that exists."""
        state_dict = state_dict.copy()
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        with torch.inference_mode(False), torch.no_grad():
            checkpoint.load(self, state_dict)
        self.__setstate__({"state": self.state, "param_groups": self.param_groups})
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        own = [
            "_stepper",
            "_fused_unscale",
            "_step_supports_amp_scaling",
            "_reasons",
            "_given_rates",
        ]
        return super().__getstate__() | {key: vars(self)[key] for key in own if key in vars(self)}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        super().__setstate__(pickled)
        self.defaults.pop("differentiable", None)  # torch adds it, and there is no such option here
        self.param_groups[:] = itertools.starmap(self._watched, enumerate(self.param_groups))
        if not isinstance(self.state, lazy_state.LazyState):
            self.state = lazy_state.LazyState(self._complete_state, self.state)


def _is_lion_k(group: dict[str, Any]) -> bool:
    return directions.look_up(group["direction"]).is_lion_k
