"""Why vLLM would not serve a compressed-tensors checkpoint, or not exactly, by its source."""

from collections.abc import Iterator, Mapping

from qlinear.formats.fusion import fused_layers, stacked_layers
from qlinear.hf.describe import float_layers
from qlinear.hf.gpt_oss import fits_own_format
from qlinear.hf.survey import Survey
from qlinear.models.anatomy import is_indexer
from qlinear.notices import Notices
from qlinear.number_types import Number
from qlinear.offline.block import Target
from qlinear.offline.summary import LayerSummary
from qlinear.scheme import ALL

FP8_BLOCK = 128


def vllm_obstacles(survey: Survey, layers: Mapping[str, LayerSummary]) -> Notices:
    found = Notices()
    every_layer = (*layers, *float_layers(survey.model, layers))
    mamba_mixers = {name.removesuffix(".dt_proj") for name in every_layer if name.endswith(".dt_proj")}

    def differ(names: list[str]) -> bool:
        return len({layers[name].target[:2] if name in layers else None for name in names}) > 1

    for name, layer in layers.items():
        for obstacle in _obstacles(layer):
            found.add(obstacle, name)
        parent, _, leaf = name.rpartition(".")
        if parent in mamba_mixers:
            found.add("it has no quantized Mamba-1 mixer, so skip these", name)
        if is_indexer(name) and leaf in ("wk", "weights_proj"):
            found.add("it needs the indexer's wk and weights_proj float, so skip these", name)
    for parts in fused_layers(every_layer):
        if differ(parts):
            found.add("it fuses q/k/v and gate/up, so the parts need one scheme", parts[0])
        elif parts[0] in layers and layers[parts[0]].target.scheme.block_rows == ALL:
            found.add("it rounds weights with one scale again where it fuses them", parts[0])
        elif ragged := [part for part in parts[:-1] if part in layers and _ends_within_a_block(layers[part])]:
            found.add(
                "it fuses these with the next layer, so FP8 blocks need N to be a multiple of 128; give both "
                "fp8-channel",
                ragged[0],
            )
    for name, parts in stacked_layers(every_layer).items():
        if differ(parts):
            found.add("it stacks a block's experts, so all need one scheme and group size, static or not alike", name)
        elif parts[0] in layers:
            for obstacle in _obstacles_to_experts(layers[parts[0]].target):
                found.add(obstacle, name)
    kinds = {name: layer.target.scheme.weights for name, layer in layers.items()}
    if survey.model.config.model_type == "gpt_oss" and not fits_own_format(survey.model, kinds):
        found.add("it reads gpt-oss only in its own format, which --scheme mxfp4 gives", next(iter(layers)))
    quantized = {name.rsplit(".", 2)[0] for name in layers}
    for floats in sorted({name.rpartition(".")[0] for name, _ in survey.match.slices} - quantized):
        found.add(
            "float experts are stored stacked, which it reads for Qwen's and GLM's models but not for Mixtral or "
            "DeepSeek. For those, give them w8a16 instead of skipping them",
            floats,
        )
    return found


def _obstacles(layer: LayerSummary) -> Iterator[str]:
    (scheme, static, *_), n, k = layer.target, layer.n, layer.k
    if scheme.activation_scope == "group" and k % 128:
        yield "its activation groups need K to be a multiple of 128"
    if scheme.is_blockwise and scheme.group_size != ALL and (scheme.weights, scheme.block_rows) != (Number.E4M3, 128):
        yield "its W8A8 needs weight scales per channel, per tensor, or in FP8 blocks of 128 x 128"
    if static and (scheme.weights.bits < 8 or scheme.group_size != ALL):
        yield "it takes static activation scales only with 8-bit weights that are scaled per channel or per tensor"
    if scheme.is_blockwise and layer.is_conv1d:
        yield "it transposes GPT-2's FP8 and W8A8 weights as if they were float ones"
    if (scheme.weights, scheme.activations) == (Number.INT4, Number.INT8) and not scheme.symmetric:
        yield "its W4A8 INT8 takes no zero points in release 0.26"
    if (scheme.weights, scheme.activations) == (Number.INT4, Number.E4M3):
        if scheme.group_size != 128 or not scheme.symmetric or n % 128 or k % 128:
            yield "its W4A8 FP8 needs groups of 128, no zero points, and N and K that are multiples of 128"
        else:
            yield "its W4A8 FP8 needs Hopper and bf16, and rounds the scaled weights to e4m3"


def _obstacles_to_experts(target: Target) -> Iterator[str]:
    if target.scheme.activations is not Number.INT8:
        return
    if target.scheme.weights is Number.INT4:
        yield "it runs experts with INT8 activations and 4-bit weights only on CPUs; give them w4a16"
    elif target.static:
        yield "its W8A8 INT8 experts take no static activation scales"


def _ends_within_a_block(layer: LayerSummary) -> bool:
    return layer.target.scheme.block_rows == FP8_BLOCK and layer.n % FP8_BLOCK != 0
