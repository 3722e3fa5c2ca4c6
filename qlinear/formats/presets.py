"""compressed-tensors' named schemes, as in `config_groups: {"W4A16": ["Linear"]}`, where qlinear has kernels."""

from typing import Any

_INT4, _INT8, _FP8 = {"num_bits": 4}, {"num_bits": 8}, {"num_bits": 8, "type": "float"}
_GROUP = {"strategy": "group", "group_size": 128}
_CHANNEL, _TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_MXFP4 = _NVFP4 | {"strategy": "group", "group_size": 32}
_W8A8 = {"weights": _INT8 | _CHANNEL, "input_activations": _INT8 | _TOKEN}

PRESETS: dict[str, dict[str, Any]] = {
    "UNQUANTIZED": {},
    "W4A16": {"weights": _INT4 | _GROUP},
    "W4A16_ASYM": {"weights": _INT4 | _GROUP | {"symmetric": False}},
    "W8A16": {"weights": _INT8 | _GROUP},
    "W4A8": {"weights": _INT4 | _GROUP, "input_activations": _INT8 | _TOKEN},
    "W4AFP8": {"weights": _INT4 | _GROUP, "input_activations": _FP8 | _TOKEN},
    "W8A8": _W8A8,
    "INT8": _W8A8,
    "NVFP4A16": {"weights": _NVFP4},
    "NVFP4": {"weights": _NVFP4, "input_activations": _NVFP4},
    "MXFP4A16": {"weights": _MXFP4},
    "MXFP4": {"weights": _MXFP4, "input_activations": _MXFP4},
    "MXFP4XFP8": {"weights": _MXFP4, "input_activations": _FP8 | _GROUP | {"dynamic": True}},
    "FP8": {"weights": _FP8, "input_activations": _FP8},
    "FP8_DYNAMIC": {"weights": _FP8 | _CHANNEL, "input_activations": _FP8 | _TOKEN},
    "FP8_BLOCK": {
        "weights": _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": _FP8 | _GROUP | {"dynamic": True},
    },
}
