"""NVIDIA ModelOpt's checkpoints. The config lists the algorithms, and a layer's tensors show which one it has."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from qlinear.activations import Activations
from qlinear.formats.base import ONE_NUMBER, Reader, Recipe, Stacks, StoredModule, UnfitError, Writer
from qlinear.formats.fp4 import Fp4Tensors
from qlinear.formats.fp8 import require_wide_blocks
from qlinear.formats.keys import REMEDY
from qlinear.formats.settings import Settings
from qlinear.formats.tensors import FLOATS
from qlinear.number_types import FP4_GROUPS, Number
from qlinear.plain import BLOCK_COLUMNS, PlainLayer
from qlinear.scheme import ALL, count_of
from qlinear.weight import QuantizedWeight

TENSORS = Fp4Tensors("weight", "weight_scale", "weight_scale_2", "input_scale")
MIXED, PER_TENSOR, PER_CHANNEL, IN_BLOCKS = "MIXED_PRECISION", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"
FP4 = {"NVFP4": Number.NVFP4, "W4A16_NVFP4": Number.NVFP4, "MXFP4": Number.MXFP4, "W4A16_MXFP4": Number.MXFP4}
ALGORITHMS = (*FP4, PER_TENSOR, PER_CHANNEL, IN_BLOCKS)
LACKS = {"_AWQ": "its inputs need a pre_quant_scale", "_SVD": "its weights need a low-rank correction"}


def flattened(settings: Settings) -> Settings:
    """hf_quant_config.json, and some copies of it in config.json, keep the settings one level down."""
    if not isinstance(inner := settings.values.get("quantization"), dict) or "quant_algo" not in inner:
        return settings
    outer = Settings({"quant_method": "modelopt"} | settings.values | {"quantization": None}, settings.place)
    return outer.updated(settings.section("quantization"), inner)


class ModelOptReader(Reader):
    name = "ModelOpt"
    markers = ("weight_scale", "weight_scale_2", "input_scale")

    def __init__(self, settings: Settings) -> None:
        # config_groups repeats the algorithms in the words of compressed-tensors, though not in its meaning.
        settings.accept("producer quant_library config_groups exclude_modules")
        self._group_sizes: dict[str, int] = {}  # by algorithm
        is_mixed = settings.get("quant_algo", str, "").upper() == MIXED
        parts = [part for _, part in settings.sections("quantized_layers")] if is_mixed else [settings]
        if is_mixed:
            settings.accept("group_size")
        if not parts:
            raise settings.error("quantized_layers", f"is missing; {MIXED} calls for it")
        for part in parts:
            if "quant_algo" in part:  # or else only the KV cache is quantized
                self._add(part)
        self.promises_layers = bool(self._group_sizes)
        roles = {"": "weight"} | {f"_{role}": role for role in (*self.markers, "bias")}
        self.stacks = Stacks(roles, "the model's", self._group_sizes.get(IN_BLOCKS, 1))

    def _add(self, settings: Settings) -> None:
        if (algorithm := settings.get("quant_algo", str).upper()) not in ALGORITHMS:
            lack = "".join(f"{cause} at run time; " for ending, cause in LACKS.items() if algorithm.endswith(ending))
            raise settings.refusal("quant_algo", f"{lack}qlinear reads {', '.join((*ALGORITHMS, MIXED))}. {REMEDY}")
        if algorithm in FP4:
            size = settings.choice("group_size", [FP4_GROUPS[FP4[algorithm]]], FP4_GROUPS[FP4[algorithm]])
        elif algorithm == IN_BLOCKS:
            size = settings.group_size("group_size", BLOCK_COLUMNS)
        else:
            size = ALL
            settings.accept("group_size")
        self._group_sizes[algorithm] = size

    def prepare(self, module: StoredModule) -> Recipe:
        algorithm = self._algorithm_of(module)
        if algorithm not in FP4:
            return _prepare_fp8(module, algorithm, self._group_sizes[algorithm])
        kind = FP4[algorithm]
        # An expert that calibration never reached may have no input_scale.
        fp4_inputs = bool(module.entry("input_scale")) if kind is Number.NVFP4 else algorithm == "MXFP4"
        return TENSORS.prepare(module, kind, fp4_inputs, self.notices)

    def _algorithm_of(self, module: StoredModule) -> str:
        """If none of the config's fits, the nearest, whose checks then name the tensor at fault."""
        weight, scale = module.entry("weight"), module.entry("weight_scale")
        if weight and weight.dtype == "U8":
            kind = Number.MXFP4 if scale and scale.dtype in ("U8", "F8_E8M0") else Number.NVFP4
            fitting = [*(name for name in FP4 if FP4[name] is kind), *FP4]
        elif scale and scale.shape in ONE_NUMBER and module.entry("input_scale"):
            fitting = [PER_TENSOR]
        else:
            fitting = [PER_CHANNEL] if scale and scale.shape in ((module.n,), (module.n, 1)) else [IN_BLOCKS]
        if not self._group_sizes:
            raise module.error("weight", "belongs to a quantized layer, but the config has no quant_algo")
        return next(name for name in (*fitting, *reversed(ALGORITHMS)) if name in self._group_sizes)


def _prepare_fp8(module: StoredModule, algorithm: str, size: int) -> Recipe:
    n, k, rows = module.n, module.k, 1 if algorithm == PER_CHANNEL else size
    shape = (count_of(n, rows), count_of(k, size))
    others = {PER_TENSOR: ONE_NUMBER, PER_CHANNEL: [(n,)], IN_BLOCKS: [(shape[0], 1, shape[1], 1)]}[algorithm]
    module.claim("weight", ["F8_E4M3"], (n, k), why=algorithm)
    module.claim("weight_scale", FLOATS, *others, shape, why=algorithm)
    require_wide_blocks(module, "weight_scale", size)
    if algorithm == PER_TENSOR:
        module.claim_static_range("input_scale")

    def read(device: torch.device) -> PlainLayer:
        scales = module.read_floats("weight_scale", device).reshape(shape)
        weight = QuantizedWeight(module.read("weight", device), scales, None, None, size, rows)
        if algorithm == PER_TENSOR:
            return PlainLayer(
                Number.E4M3, weight, Activations(Number.E4M3, "tensor", static=module.read_static_range("input_scale"))
            )
        return PlainLayer(Number.E4M3, weight, Activations(Number.E4M3) if algorithm == PER_CHANNEL else None)

    return module.recipe(Number.E4M3, "weight", read)


class ModelOptWriter(Writer):
    """For NVFP4 weights whose global scales multiply, and the FP8 ones beside them."""

    name = "modelopt"

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[str, dict[str, Any]] = {}

    def tensors(self, name: str, layer: PlainLayer) -> dict[str, Tensor]:
        kind, weight, activations = layer
        if kind.is_fp4:
            algorithm = "W4A16_" * (weight.fp4_input_scale is None) + kind.upper()
            self._layers[name] = {"quant_algo": algorithm, "group_size": FP4_GROUPS[kind]}
            return TENSORS.write(layer)
        sizes, static = (weight.block_rows, weight.group_size), activations and activations.static
        if kind is Number.E4M3 and sizes == (ALL, ALL) and static:
            self._layers[name] = {"quant_algo": PER_TENSOR}
            scales = {
                "weight_scale": weight.scales[0, 0],
                "input_scale": torch.tensor(static.scale, dtype=torch.float32),
            }
        elif kind is Number.E4M3 and sizes == (1, ALL) and activations == Activations(kind):
            self._layers[name], scales = {"quant_algo": PER_CHANNEL}, {"weight_scale": weight.scales[:, 0]}
        elif kind is Number.E4M3 and _has_square_blocks(weight) and activations is None:
            self._layers[name] = {"quant_algo": IN_BLOCKS, "group_size": BLOCK_COLUMNS}
            scales = {"weight_scale": weight.scales[:, None, :, None]}
        else:
            raise UnfitError(f"a scheme other than {', '.join(ALGORITHMS)}")
        return {"weight": weight.values} | scales

    def settings(self, float_layers: list[str], aliases: Mapping[str, list[str]]) -> dict[str, Any]:
        first, *others = self._layers.values()
        is_mixed = any(other != first for other in others)
        schemes = {"quant_algo": MIXED, "quantized_layers": self._layers} if is_mixed else first
        return {"quant_method": "modelopt", "ignore": float_layers} | schemes


def _has_square_blocks(weight: QuantizedWeight) -> bool:
    sides = zip((weight.block_rows, weight.group_size), weight.values.shape, strict=True)
    return all(min(length, length if size == ALL else size) == min(length, BLOCK_COLUMNS) for size, length in sides)
