"""Which layout a config of the GPTQ family names. GPTQ's two versions have the same tensors, so only keys tell."""

import re

from qlinear.formats.keys import REMEDY
from qlinear.formats.settings import Settings

V1, V2, AWQ = "gptq", "gptq_v2", "gemm"
FORMAT_KEYS = ("checkpoint_format", "format", "version")
PACKINGS = {  # auto-round's names. Early releases add that of a kernel.
    r"auto|(auto_round:)?(auto_)?gptq(:(exllamav[12]|triton(v2)?|cuda))?": V1,
    r"auto_round(:(gptqmodel|exllamav2|triton(v2)?))?": V2,
    r"(auto_round:)?(auto_)?awq(:gemm)?": AWQ,
}


def stated_layouts(settings: Settings) -> dict[str, str]:
    """By the key that states it. A name that stands for none of the three is given as it is."""
    stated = {key: settings.get(key, str).lower() for key in FORMAT_KEYS if key in settings}
    if "packing_format" in settings:
        stated["packing_format"] = _layout(settings.get("packing_format", str))
    elif "auto" in settings.get("quant_method", str, "").lower():
        # Early releases name the packing under "backend", where later ones have the name of a kernel.
        backend = settings.get("backend", str, "auto")
        if backend.startswith("auto_round") or _layout(backend) == AWQ:
            stated["backend"] = _layout(backend)
    return stated


def layout_among(settings: Settings, *allowed: str) -> str:
    """The first is the default."""
    stated = stated_layouts(settings)
    first = next(iter(stated), "")
    for key, layout in stated.items():
        if layout not in allowed:
            raise settings.refusal(key, f"that is another layout; qlinear reads {', '.join(allowed)}. {REMEDY}")
        if layout != stated[first]:
            raise settings.refusal(key, f"{first} contradicts it. Remove the one that is out of date")
    settings.choice("is_marlin_format", [False], False, "the weights are in Marlin's layout; ")
    settings.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    return stated.get(first, allowed[0])


def _layout(packing: str) -> str:
    return next((layout for names, layout in PACKINGS.items() if re.fullmatch(names, packing.lower())), packing)
