"""Batch invariance for all the quantized layers of a module."""

from torch import nn

from qlinear.layers.linear import QuantLinear


def set_batch_invariant(model: nn.Module, wanted: bool = True) -> None:
    """Makes a row's bits from every quantized layer of `model` independent of the other rows, and of their count.

    If any layer cannot be, it raises ValueError before it changes one.
    """
    layers = {name: one for name, one in model.named_modules() if isinstance(one, QuantLinear)}
    if wanted and not layers:
        raise ValueError("only quantized layers can be batch-invariant, and there are none yet; quantize first")
    for name, layer in layers.items():
        layer.check_invariance(wanted, name or "the layer")
    for layer in layers.values():
        layer.batch_invariant = wanted
