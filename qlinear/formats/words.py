"""Signed codes as unsigned fields of int32 words, lowest field first, along the last dimension."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def word_count(fields: int, bits: int) -> int:
    return -(-fields * bits // 32)


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [rows, words] to int8 [rows, count], with 2 ** (bits - 1) taken from each field."""
    fields = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    fields = torch.stack([fields & 15, fields >> 4], dim=-1).flatten(1) if bits == 4 else fields.clone()
    return fields.sub_(1 << bits - 1).view(torch.int8)[:, :count]


def pack_words(codes: Tensor, bits: int) -> Tensor:
    """The inverse of unpack_words. The last word's spare fields are zero."""
    fields = pad(codes.view(torch.uint8) + (1 << bits - 1), (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        fields = fields[:, 0::2] | fields[:, 1::2] << 4
    return fields.reshape(-1).view(torch.int32).view(len(codes), -1)
