import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qlinear.formats.awq import unpack_awq
from qlinear.formats.words import pack_words, unpack_words
from tiny_checkpoints import words


def word(bits):
    return torch.tensor([[bits]], dtype=torch.int64).to(torch.int32)


@pytest.mark.parametrize(
    ("unpacked", "codes"),
    [
        (unpack_words(word(0x76543210), 4, 8), range(-8, 0)),  # GPTQ's unsigned 0..7
        (unpack_words(word(0xFEDCBA98), 4, 8), range(8)),  # a negative int32
        (unpack_words(word(0xFF807F00), 8, 4), [-128, -1, 0, 127]),
        (unpack_awq(word(0x75316420), 8), range(-8, 0)),
        (unpack_awq(word(0xFDB9ECA8), 8), range(8)),
    ],
)
def test_hand_written_words(unpacked, codes):
    assert unpacked.tolist() == [list(codes)]


@given(st.integers(1, 9), st.integers(1, 40), st.sampled_from([4, 8]), st.booleans(), st.integers(0, 99))
def test_words_match_a_field_by_field_packer(rows, count, bits, transposed, seed):
    offset, generator = 2 ** (bits - 1), torch.Generator().manual_seed(seed)
    codes = torch.randint(-offset, offset, (rows, count), dtype=torch.int8, generator=generator)
    expected = words(codes.long() + offset, bits)
    if transposed:
        codes, expected = codes.T.contiguous().T, expected.T.contiguous().T
    before = expected.clone()

    assert torch.equal(pack_words(codes, bits), expected)
    assert torch.equal(unpack_words(expected, bits, count), codes)
    assert torch.equal(expected, before)
    if bits == 4:
        assert torch.equal(unpack_awq(words(codes.long() + 8, 4, (0, 2, 4, 6, 1, 3, 5, 7)), count), codes)
