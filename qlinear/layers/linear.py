"""QuantLinear: nn.Linear on a packed, quantized weight."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from qlinear.activations import checked_range
from qlinear.kernels import cpu, expansion, ops, plan, reference
from qlinear.kernels.catalog import Gpu, shape_of, usable_kernels
from qlinear.kernels.expansion import Expansion
from qlinear.kernels.families import Kernel, Shape
from qlinear.kernels.heuristic import choose_kernels, invariant_order
from qlinear.kernels.invariance import require_row_scales
from qlinear.kernels.layout import BUFFERS, KERNEL_DTYPES, SCOPES, PackedWeight, describe_header, pack, unpack
from qlinear.layers.floats import float_weight
from qlinear.layers.gradients import FrozenWeight
from qlinear.layers.weight_view import READ_ONLY, WeightView
from qlinear.quantize.rounding import quantize_weight
from qlinear.scheme import Scheme, load_scheme
from qlinear.weight import checked_weight, real_tensor, stored_floats

INPUT_DTYPES = (*KERNEL_DTYPES, torch.float32, torch.float64)
OTHER_INPUT = (
    "the fused kernels take only bfloat16 and float16 on a CUDA GPU. Cast the model, for example with "
    "model.to(torch.bfloat16)."
)
WIDE_SCALES = (
    "a row of the layer's MXFP4 scales spans more than the kernels hold in the input's type. bfloat16 holds far more "
    "than float16."
)


class QuantLinear(nn.Module):
    """y = x W^T + bias, from [..., K] to [..., N] in x's dtype. Build one with `from_float` or `from_quantized`.

    It runs on fused kernels, or on a PyTorch reference for float64, and for float32 on a GPU.
    """

    # All integer tensors, so that casting the module cannot touch codes or scales.
    codes: Tensor
    groups: Tensor
    channels: Tensor | None
    columns: Tensor | None
    input_range: Tensor | None
    header: Tensor
    bias: nn.Parameter | None
    # An index, since a torch.device here makes torch.compile check every guard of the enclosing module at each call.
    _planned_gpu: int | None
    _kernel_dtypes: tuple[torch.dtype, ...]
    _has_wide_scales: bool  # if so, those are not all. The usual call reads only this, for the same reason
    _expansion: Expansion | None
    _adds_up_as = 0  # if batch-invariant: the N of the layer whose best order of sums it keeps to

    def __init__(self, packed: PackedWeight, scheme: Scheme, bias: Tensor | None, float_dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = packed.layout.n, packed.layout.k
        self.scheme = scheme
        self._layout = packed.layout
        self._float_dtype = float_dtype
        for name, tensor in (dict.fromkeys(BUFFERS) | packed.tensors()).items():
            self.register_buffer(name, tensor)
        self.register_parameter("bias", None if bias is None else self._checked_bias(bias, packed.codes.device))
        self._forced_kernel: str | None = None
        self._reported_reference = False
        self._prepare()

    @classmethod
    def from_float(
        cls,
        linear: nn.Module,
        scheme: str | Scheme = "w4a16",
        *,
        input_scale: Tensor | float | None = None,
        input_zero: Tensor | int | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> "QuantLinear":
        """Quantizes an nn.Linear or a transformers Conv1D, which is left as it was. Keywords are `from_quantized`'s."""
        scheme = load_scheme(scheme, **options)
        static, weight = checked_range(input_scale, input_zero, scheme), float_weight(linear)
        layer = cls(pack(quantize_weight(weight, scheme), scheme, static), scheme, linear.bias, weight.dtype)  # type: ignore[arg-type]
        layer.batch_invariant = batch_invariant
        return layer.train(linear.training)

    @classmethod
    def from_quantized(
        cls,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        bias: Tensor | None = None,
        scheme: str | Scheme = "w4a16",
        *,
        g_idx: Tensor | None = None,
        global_scale: Tensor | float | None = None,
        input_scale: Tensor | float | None = None,
        input_zero: Tensor | int | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> "QuantLinear":
        """Packs the weight (values - zeros) * scales, on the device of `values`.

        Args:
            values: [N, K], one code per element: signed int8, float8_e4m3fn for the fp8 schemes, or uint8 for FP4.
            scales: [N, groups] or [row blocks, groups], of any float type and either sign. They are never rounded.
                Those of mxfp4 are float8_e8m0fnu, and those of nvfp4 float8_e4m3fn; or their bytes.
            zeros: signed integers or floats, shaped like `scales`.
            bias: [N], of any float type.
            scheme: a preset's name.
            g_idx: [K], the group of each column, for act-order checkpoints.
            global_scale: for nvfp4, a number that multiplies all the scales, or one for each row.
            input_scale: one static scale for 8-bit activations. Without it, scales are dynamic.
            input_zero: the static zero point of int8 activations.
            batch_invariant: the first value of that attribute.
            options: such as `group_size` (-1: per channel); they override the preset's.
        """
        scheme = load_scheme(scheme, **options)
        weight = checked_weight(values, scales, zeros, g_idx, scheme, global_scale)
        packed = pack(weight, scheme, checked_range(input_scale, input_zero, scheme))
        layer = cls(packed, scheme, bias, weight.float_dtype)
        layer.batch_invariant = batch_invariant
        return layer

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or (dtype := x.dtype) not in INPUT_DTYPES:
            raise TypeError(
                f"the input must be a bfloat16, float16 or float32 tensor, not {getattr(x, 'dtype', type(x))}"
            )
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"the input must be [..., {self.in_features}], not {list(x.shape)}")
        if forward_ad._current_level >= 0:  # the op would drop the tangent, which then reads as zero
            raise NotImplementedError("QuantLinear has no forward-mode derivative, as jvp needs; use backward()")
        if dtype is torch.float32 and x.is_cuda and torch.is_autocast_enabled("cuda"):
            x = x.to(torch.get_autocast_dtype("cuda"))
        # Eager decoding is bound by the host, where Module.__getattr__ would cost as much as the launch.
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias  # noqa: SIM401
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return FrozenWeight.apply(x, bias, self)  # type: ignore[no-any-return]
        return self.multiply(x, bias)

    def dequantize(self) -> Tensor:
        """The float32 [N, K] weight: exactly (values - zeros) * scales, in the original column order."""
        return unpack(self.packed).dequantize()

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.codes, self.groups, self.channels, self.columns, self.input_range, self._layout)

    @property
    def weight(self) -> Tensor:
        """A read-only stand-in for nn.Linear's weight, which costs nothing until something computes with it."""
        if torch.compiler.is_compiling():  # the compiler drops this where only its dtype or shape is used
            return self.dequantize().to(self._float_dtype)
        return WeightView(self.dequantize, (self.out_features, self.in_features), self._float_dtype, self.codes.device)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        if getattr(value, "dequantizer", None) != self.dequantize:  # PEFT hands a layer its own weight as it unloads
            raise RuntimeError(READ_ONLY)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":  # assigning a Parameter comes here, and not to the setter
            raise RuntimeError(READ_ONLY)
        super().register_parameter(name, param)

    @property
    def batch_invariant(self) -> bool:
        """Whether a row's bits depend on nothing but that row. That leaves fewer kernels to choose from."""
        return self._adds_up_as != 0

    @batch_invariant.setter
    def batch_invariant(self, wanted: bool) -> None:
        self.check_invariance(wanted, "the layer")
        if wanted != self.batch_invariant:
            self.add_up_as(self.out_features if wanted else 0)

    def check_invariance(self, wanted: bool, name: str) -> None:
        """Raises what setting `batch_invariant` would."""
        if not isinstance(wanted, bool):
            raise TypeError(f"batch_invariant must be True or False, not {wanted!r}")
        if wanted:
            require_row_scales(name, SCOPES[self._layout.scope])
            self._require_steady(self._forced_kernel)

    def add_up_as(self, n: int) -> None:
        """Keeps to the order of sums that suits a layer of `n` channels. 0 lets every M have its own."""
        self._adds_up_as = n
        self.header = self.header.view(-1)  # whatever has joined or recorded this layer watches its tensors
        self._prepare()

    def kernel_for(self, x: Tensor | int) -> str:
        """The name of the kernel that this input, or this many 16-bit tokens, gets; or "reference"."""
        tokens, dtype = (x.numel() // self.in_features, x.dtype) if isinstance(x, Tensor) else (x, None)
        if self.codes.is_cpu:
            return cpu.kernel_for(tokens, dtype, self._cpu_plan)
        if not self.codes.is_cuda or dtype not in (None, *self._kernel_dtypes):
            return "reference"
        if self._expansion and self._expansion.takes(tokens, dtype, self.bias):
            return expansion.NAME
        return plan.look_up(self._ranges(), tokens).name

    def available_kernels(self) -> list[str]:
        """The names that `force_kernel` takes on the layer's device. Each is right for every input."""
        if not self.codes.is_cuda:
            return list(cpu.KERNELS) if self.codes.is_cpu and cpu.HAS_KERNELS else []
        return [*self._kernels_by_name(), *[expansion.NAME] * expansion.can_expand(self._layout, self._target()[1])]

    def force_kernel(self, name: str | None) -> None:
        """Runs every call on the named kernel. None hands the choice back to the heuristic."""
        if name is not None and name not in self.available_kernels():
            raise ValueError(f"no kernel {name!r} for this layer on {self.codes.device}; see available_kernels()")
        if self.batch_invariant:
            self._require_steady(name)
        self._forced_kernel = name
        self._prepare()

    def bound(self, dtype: torch.dtype, in_step: bool) -> Callable[[Tensor], Tensor]:
        """Its forward for such input without gradients, minus the checks, on the tensors that it has now."""
        if self._planned_gpu is None or dtype not in self._kernel_dtypes:
            return self.forward
        arguments = *self.packed[:-1], self.bias, self._layout_text, self._plan_text(in_step)
        return lambda x: ops.call(ops.linear, x, *arguments)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, {self.scheme}"

    def signature(self) -> str:
        """All that a compiled graph takes for constant."""
        return f"{self._layout_text}, {self.packed.width}, {self._kernel_dtypes}, {self._plan or self._cpu_plan}"

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Its forward with this bias, for checked input and without gradients."""
        buffers, device = self._buffers, x.device
        codes: Any = buffers["codes"]
        if device != codes.device:
            raise ValueError(f"the input is on {device} but the layer is on {codes.device}; move one to the other")
        is_usual = device.index == self._planned_gpu and x.dtype in KERNEL_DTYPES and not self._has_wide_scales
        if x.is_cpu:
            if not self._cpu_plan or x.dtype is torch.float64 or (bias is not None and bias.dtype is torch.float64):
                return cpu.by_reference(x, self.packed, bias, self.batch_invariant)
        elif not (is_usual or x.is_meta):
            if x.is_cuda and x.dtype in KERNEL_DTYPES and device.index != self._planned_gpu:
                self._make_plan()  # no kernels here, or a hook moved the buffers behind our back
            if not x.is_cuda or x.dtype not in self._kernel_dtypes:
                self._report_reference(x.is_cuda and x.dtype in KERNEL_DTYPES)
                return reference.linear(x, self.packed, bias, self.batch_invariant)
        groups, channels, order = buffers["groups"], buffers["channels"], buffers["columns"]
        static, chosen = buffers["input_range"], self._cpu_plan if x.is_cpu else self._plan
        return ops.call(ops.linear, x, codes, groups, channels, order, static, bias, self._layout_text, chosen)

    @torch.compiler.assume_constant_result  # so that it runs while tracing, where a warning would break the graph
    def _report_reference(self, for_scales: bool) -> None:
        if not self._reported_reference:
            self._reported_reference = True
            cause = WIDE_SCALES if for_scales else OTHER_INPUT
            warnings.warn(f"qlinear: this input runs on the slow PyTorch reference, since {cause}", stacklevel=1)

    def _checked_bias(self, bias: Tensor, device: torch.device) -> nn.Parameter:
        bias = real_tensor(bias, "bias")
        if not bias.is_floating_point():
            raise TypeError(f"bias must be a float tensor, not {bias.dtype}")
        if bias.shape != (self.out_features,):
            raise ValueError(f"bias must be [{self.out_features}], not {list(bias.shape)}")
        return nn.Parameter(stored_floats(bias, "bias values").to(device, copy=True).contiguous(), requires_grad=False)

    def _require_steady(self, forced: str | None) -> None:
        kernel = self._kernels_by_name().get(forced) if forced else None
        if forced in (expansion.NAME, cpu.GEMM) or (kernel and kernel.order is None):
            raise ValueError(f"{forced} cannot be forced on a batch-invariant layer, since its bits depend on M")

    def _target(self, n: int = 0) -> tuple[Gpu, Shape]:
        gpu = ops.describe_gpu(self.codes.device.index)
        layout = self._layout._replace(n=n or self.out_features)
        return gpu, shape_of(layout, self.packed.width, gpu, has_order=self.columns is not None)

    def _kernels_by_name(self) -> Mapping[str, Kernel]:
        return usable_kernels(*self._target()) if self.codes.is_cuda else {}

    def _ranges(self, in_step: bool = False) -> plan.Ranges:
        if self._forced_kernel in (None, expansion.NAME):
            order = invariant_order(*self._target(self._adds_up_as)) if self.batch_invariant else None
            return choose_kernels(*self._target(), in_step, order)
        if self._forced_kernel not in (kernels := self._kernels_by_name()):
            raise ops.KernelsUnavailableError(f"{self._forced_kernel} cannot run on this GPU; call force_kernel(None)")
        return [(1, kernels[self._forced_kernel])]

    def _plan_text(self, in_step: bool = False) -> str:
        return plan.encode(self._ranges(in_step)) + (self._expansion.encode() if self._expansion else "")

    def _planned_expansion(self) -> Expansion | None:
        gpu, shape = self._target()
        if self.batch_invariant or self._forced_kernel not in (None, expansion.NAME):
            return None
        smallest_m = 1 if self._forced_kernel else expansion.smallest_m(gpu, self._layout, shape)
        return None if smallest_m is None else Expansion.of(self.packed, smallest_m)

    def _make_plan(self) -> None:
        self._expansion = self._planned_expansion()
        self._plan = self._plan_text()
        self._planned_gpu, self._kernel_dtypes = self.codes.device.index, self.packed.kernel_dtypes()
        self._has_wide_scales = self._kernel_dtypes != KERNEL_DTYPES
        if notice := plan.notice(self._target()[0], self._layout):
            warnings.warn(notice, stacklevel=1)
        ops.await_weights(self.codes.device)

    def _prepare(self) -> None:
        """Plans as soon as the weights are on a GPU, which leaves nothing for torch.compile or a capture to trip on."""
        self._layout_text = self._layout.as_text()
        self._plan, self._cpu_plan = "", cpu.plan_for(self._forced_kernel, self.batch_invariant)
        self._expansion = None
        self._planned_gpu, self._kernel_dtypes, self._has_wide_scales = None, KERNEL_DTYPES, False
        if self.codes.is_cuda:
            with contextlib.suppress(ops.KernelsUnavailableError):  # raised again by the first call that needs them
                self._make_plan()

    def _apply(self, fn: Any, recurse: bool = True) -> "QuantLinear":
        def sparing_integers(tensor: Tensor) -> Any:  # unlike every other cast, Module.type takes them too
            if not tensor.is_floating_point() and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        super()._apply(sparing_integers, recurse)
        self._float_dtype = fn(torch.empty(0, dtype=self._float_dtype)).dtype
        self._prepare()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        header, expected = state_dict.get(f"{prefix}header"), self.packed.header()
        if header is not None and (found := header.flatten().tolist()) != expected:
            errors = args[-1]
            errors.append(
                f"{prefix}header: found {describe_header(found)}, but the layer is {describe_header(expected)}"
            )
            return
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._prepare()


def has_quantized_layers(model: nn.Module) -> bool:
    return any(isinstance(module, QuantLinear) for module in model.modules())
