"""Native FP8 checkpoints: a scale per tensor, channel or block."""

import torch

from qlinear.activations import Activations
from qlinear.formats.base import ONE_NUMBER, Reader, Recipe, Stacks, StoredModule, is_usually_float
from qlinear.formats.keys import AUTO_ROUND_ACTIVATIONS, AUTO_ROUND_TUNING, REMEDY
from qlinear.formats.settings import Settings
from qlinear.formats.tensors import FLOATS
from qlinear.number_types import Number
from qlinear.plain import BLOCK_COLUMNS, PlainLayer, fits_blocks, scheme_for
from qlinear.scheme import ALL, Scheme, count_of
from qlinear.weight import QuantizedWeight

FLOAT_WEIGHTS_NOTICE = "activations are not quantized where the weights are not"
STACK_ROLES = {"": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "activation_scale", "_bias": "bias"}
SCOPES = {-1: "token", 0: "tensor", BLOCK_COLUMNS: "group"}  # by auto-round's act_group_size
WEIGHT_KEYS = "bits data_type group_size sym desc_act weight_per_tensor quant_scheme"  # all of which the tensors show


def require_wide_blocks(module: StoredModule, suffix: str, columns: int) -> None:
    if not fits_blocks(columns, module.k):
        raise module.error(suffix, f"has a scale per {columns} columns; FP8 needs a multiple of {BLOCK_COLUMNS}")


class Fp8Reader(Reader):
    name = "FP8"
    markers = ("weight_scale", "weight_scale_inv", "input_scale", "activation_scale")

    def __init__(self, settings: Settings) -> None:
        if str(settings.values.get("weight_scale_semantics")).lower() == "inverse":
            raise settings.refusal(
                "weight_scale_semantics",
                "its scales divide the weights, and their reciprocals would not be exact; qlinear reads scales that "
                "multiply",
            )
        settings.choice("fmt", ("e4m3", "e4m3fn", "float8_e4m3fn"), "e4m3")
        for key in ("expert_dtype", "store_dtype"):
            settings.choice(key, ["fp8"], "fp8")
        settings.accept("is_checkpoint_fp8_serialized", AUTO_ROUND_TUNING)
        # Some loaders also round the activations' scales to powers of two. That is no more accurate.
        self._exponents = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
        self._activation_scheme = settings.choice("activation_scheme", ("dynamic", "static", ""), "")
        self._block = settings.block("weight_block_size") if "weight_block_size" in settings else None
        self.stacks = Stacks(STACK_ROLES, "either", self._block[0] if self._block else 1)
        usual = "tensor" if settings.get("act_per_tensor", bool, False) else "group" if self._block else "token"
        self._scope = self._activation_scope(settings, usual)
        for name, rule in settings.sections("extra_config"):
            if rule.get("bits", int, 8) >= 16:
                rule.accept(WEIGHT_KEYS, AUTO_ROUND_ACTIVATIONS)
                if rule.get("act_bits", int, 16) < 16:
                    self.notices.add(FLOAT_WEIGHTS_NOTICE, name[:100])
            elif self._activation_scope(rule, self._scope) != self._scope:
                raise rule.refusal("act_group_size", f"qlinear reads one FP8 scheme for all layers. {REMEDY}")

    def _activation_scope(self, settings: Settings, usual: str) -> str:
        """auto-round describes the scheme a second time, in keys of its own."""
        settings.accept(WEIGHT_KEYS)
        settings.choice("act_bits", [8], 8)
        settings.choice("act_data_type", ("fp", "fp8", "fp8_sym", "block_fp8_sym"), "fp")
        settings.choice("act_sym", [True], True, "FP8 has no zero points; ")
        dynamic = self._activation_scheme != "static"
        if settings.get("act_dynamic", bool, dynamic) != dynamic:
            raise settings.refusal("act_dynamic", "activation_scheme contradicts it. Remove the one that is wrong")
        return SCOPES[settings.choice("act_group_size", SCOPES)] if "act_group_size" in settings else usual

    def described_scheme(self, layer: str) -> Scheme | None:
        rows, columns = self._block or (ALL, ALL)
        scheme = scheme_for(Number.E4M3, Activations(Number.E4M3, self._scope), columns, rows, symmetric=True)
        return None if is_usually_float(layer) else scheme

    def prepare(self, module: StoredModule) -> Recipe:
        n, k = module.n, module.k
        # Despite its name, weight_scale_inv multiplies.
        names = ("weight_scale_inv", "weight_scale") if self._block else ("weight_scale", "weight_scale_inv")
        scale = next(filter(module.entry, names), names[0])
        dtypes = (*FLOATS, "F8_E8M0", *["U8"] * self._exponents)
        module.claim("weight", ["F8_E4M3"], (n, k), why="FP8 weights")
        if self._block:
            rows, columns = self._block
            module.claim(scale, dtypes, (count_of(n, rows), count_of(k, columns)), why=f"blocks of {rows} x {columns}")
            require_wide_blocks(module, scale, columns)
        else:
            module.claim(scale, dtypes, *ONE_NUMBER, (n,), (n, 1), why="no weight_block_size")
            rows, columns = ALL if module.source.entries[f"{module.prefix}.{scale}"].shape in ONE_NUMBER else 1, ALL
        as_bytes = module.source.entries[f"{module.prefix}.{scale}"].dtype == "U8"

        input_scale = next(filter(module.entry, ("input_scale", "activation_scale")), None)
        if input_scale and self._activation_scheme == "dynamic":
            raise module.error(input_scale, "is a static scale, but the config says activation_scheme: dynamic")
        if input_scale or self._activation_scheme == "static":
            module.claim_static_range(input_scale or "input_scale")

        def read(device: torch.device) -> PlainLayer:
            scales = module.read_floats(scale, device, torch.float8_e8m0fnu if as_bytes else None)
            scales = scales.reshape(count_of(n, rows), count_of(k, columns))
            static = module.read_static_range(input_scale) if input_scale else None
            activations = Activations(Number.E4M3, self._scope, static=static)
            weight = QuantizedWeight(module.read("weight", device), scales, None, None, columns, rows)
            return PlainLayer(Number.E4M3, weight, activations)

        return module.recipe(Number.E4M3, "weight", read)
