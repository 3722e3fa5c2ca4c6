import itertools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import SCHEMES, make_case
from qlinear.kernels import expansion, expert_plans, ops, plan
from qlinear.kernels.catalog import H100, Gpu, footprint, shape_of, usable_kernels
from qlinear.kernels.families import FAMILIES
from qlinear.kernels.heuristic import choose_kernels, invariant_order
from qlinear.kernels.instances import INSTANCES

ALONE = (0,) * 7  # no clusters
A100 = Gpu(108, 166912, "80", (108, *ALONE), (8, 0))
RTX_3090 = Gpu(82, 101376, "80", (82, *ALONE), (8, 6))
RTX_4090 = Gpu(128, 101376, "89", (128, *ALONE), (8, 9))
B200 = Gpu(148, 232448, "89", (148, *ALONE), (10, 0))
GPUS = [H100, H100._replace(sm_count=16, clusters=(16, 8, 5, 4, 3, 2, 2, 0)), A100, RTX_3090, RTX_4090, B200]


VARIANTS = [
    *({"scheme": scheme} for scheme in SCHEMES),
    {"scheme": "w4a16", "group_size": 32, "scale_dtype": torch.float32, "zeros": torch.float32},  # the largest stage
    {"scheme": "w4a16", "group_size": -1},
    {"scheme": "w8a16", "group_size": 64, "zeros": torch.int8},
    {"scheme": "w4a8-fp8", "group_size": 64, "zeros": torch.int8},
    {"scheme": "w4a8-int8", "group_size": 64},
    {"scheme": "w4a8-int8", "symmetric_activations": False},
    {"scheme": "fp8-block", "block_rows": 48},
    {"scheme": "fp8-block", "weight_only": True},
    {"scheme": "w8a16", "group_size": 32, "scale_dtype": torch.float32, "zeros": torch.int8},
]


def layout_of(scheme, n=4096, k=4096, block_rows=None, weight_only=False, **options):
    layout = make_case(256, 256, "cpu", scheme=scheme, **options).layer.packed.layout
    layout = layout._replace(input_type=0, scope=0) if weight_only else layout
    group_size = layout.group_size if layout.group_size < 256 else 2**16  # per channel stays so
    return layout._replace(n=n, k=k, group_size=group_size, block_rows=block_rows or layout.block_rows)


def shape(scheme, n=4096, k=4096, **options):
    return shape_of(layout_of(scheme, n, k, **options), k, H100)


@pytest.fixture(scope="module")
def rehearse():
    """The stages and shared bytes of the compiled launcher, which raises for a kernel that cannot take the weight."""
    if not (ops.LIBRARY.exists() and torch.version.cuda):
        pytest.skip("needs the compiled kernels, though no GPU")
    ops.load_library()

    def run(layout, m, ranges, gpu):
        try:
            traits = [gpu.sm_count, gpu.shared_bytes, int(gpu.hopper), int(gpu.fp8)]
            return tuple(torch.ops.qlinear.rehearse(layout.as_text(), m, plan.encode(ranges), traits))
        except RuntimeError as error:
            if "this build lacks" in str(error) and "QLINEAR_ARCHS" in os.environ:
                pytest.skip("needs the build for every GPU")
            raise

    return run


@pytest.mark.parametrize("gpu", [H100, A100, RTX_4090], ids=["H100", "A100", "RTX 4090"])
def test_each_familys_footprint_is_its_launchers(rehearse, gpu):
    compared = set()
    for variant, k in itertools.product(VARIANTS, (136, 1100, 14336)):
        layout = layout_of(k=k, **variant)
        weight = shape_of(layout, k, gpu, has_order=True)
        for kernel, m in itertools.product(usable_kernels(gpu, weight).values(), (1, 3, 300)):
            expected = footprint(kernel, gpu, weight, m)[:2]
            assert rehearse(layout, m, [(1, kernel)], gpu) == expected, (variant, k, kernel.name, m)
            compared.add(kernel.instance.family)
    assert compared == {name for name, family in FAMILIES.items() if gpu.architecture in family.architectures}


@settings(max_examples=80)
@given(st.sampled_from(GPUS), st.sampled_from(VARIANTS), st.integers(1, 256000), st.integers(1, 64000), st.booleans())
def test_every_m_gets_a_kernel_that_its_launcher_takes(rehearse, gpu, variant, n, k, in_step):
    layout = layout_of(n=n, k=k, **variant)
    ranges = choose_kernels(gpu, shape_of(layout, k, gpu), in_step)
    assert ranges[0][0] == 1
    assert all(a[0] < b[0] and a[1] != b[1] for a, b in itertools.pairwise(ranges))
    for m in (*(first + offset for first, _ in ranges[1:] for offset in (-1, 0)), 10**6):
        assert rehearse(layout, m, ranges, gpu)[1] <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("scheme", "gpu", "name", "cause"),
    [
        ({"scheme": "w4a8-int8", "group_size": 64}, H100, "wgmma8-128x128-solo", "groups of this size"),
        ({"scheme": "w4a8-int8"}, A100, "wgmma8-128x128-solo", "need a Hopper GPU"),
    ],
)
def test_a_launcher_refuses_what_the_catalog_leaves_out(rehearse, scheme, gpu, name, cause):
    layout, kernel = layout_of(**scheme), usable_kernels(H100, shape("w4a8-int8"))[name]
    assert name not in usable_kernels(gpu, shape_of(layout, layout.k, gpu))
    rehearse(layout_of("w4a8-int8"), 64, [(1, kernel)], H100)
    with pytest.raises(RuntimeError, match=cause):
        rehearse(layout, 64, [(1, kernel)], gpu)


def test_every_instance_can_be_forced_somewhere():
    shapes = [(gpu, shape_of(layout_of(**variant), 4096, gpu, True)) for gpu in GPUS for variant in VARIANTS]
    assert {kernel.instance for pair in shapes for kernel in usable_kernels(*pair).values()} == set(INSTANCES)


@pytest.mark.parametrize(
    ("gpu", "scheme", "options", "family"),
    [
        *((gpu, scheme, {}, "mma16") for gpu in (A100, RTX_3090) for scheme in ("w4a16", "w8a16", "nvfp4", "w4a8-fp8")),
        *((A100, scheme, {}, "mma8") for scheme in ("w4a8-int8", "w8a8-int8")),
        *((RTX_4090, scheme, {}, "mma8") for scheme in ("w4a8-fp8", "fp8-block", "fp8-channel", "fp8-tensor")),
        (RTX_3090, "w4a16", {"group_size": 32, "scale_dtype": torch.float32, "zeros": torch.float32}, "mma16"),
        (RTX_3090, "w4a8-int8", {"group_size": 32}, "mma16"),
        (A100, "fp8-block", {}, "widened"),
        (H100, "fp8-block", {"weight_only": True}, "widened"),
    ],
)
def test_batches_get_a_tiled_kernel_where_wgmma_cannot_serve(gpu, scheme, options, family):
    weight = shape_of(layout_of(scheme, 14336, **options), 4096, gpu)
    assert plan.look_up(choose_kernels(gpu, weight), 256).instance.family == family
    assert expert_plans.choose_kernels(gpu, weight, 8)[-1][1].instance.family == family


@pytest.mark.parametrize(
    ("gpu", "options", "expands"),
    [
        (B200, {"scheme": "w4a16"}, True),
        (H100, {"scheme": "fp8-block", "weight_only": True}, True),
        (H100, {"scheme": "w4a16"}, False),
        (RTX_4090, {"scheme": "w4a16"}, False),
        (B200, {"scheme": "w4a8-int8"}, False),
        (B200, {"scheme": "w4a16", "zeros": torch.float32}, False),
    ],
)
def test_long_prompts_are_expanded_where_the_library_has_faster_instructions(gpu, options, expands):
    layout = layout_of(**options)
    smallest_m = expansion.smallest_m(gpu, layout, shape_of(layout, 4096, gpu))
    assert 128 < smallest_m <= 1025 if expands else smallest_m is None


@pytest.mark.parametrize("gpu", GPUS)
def test_an_invariant_plan_keeps_to_one_order_of_sums(gpu):
    for variant, (n, k) in itertools.product(VARIANTS[::2], [(576, 1536), (28672, 4096)]):
        weight = shape_of(layout_of(n=n, k=k, **variant), k, gpu)
        dense = choose_kernels(gpu, weight, order=invariant_order(gpu, weight))
        for ranges in (dense, expert_plans.choose_kernels(gpu, weight, 16, invariant=True)):
            (order,) = {kernel.order for _, kernel in ranges}
            assert order is not None


@pytest.mark.parametrize(("m", "family"), [(0, "stream"), (1, "stream"), (64, "wgmma16"), (10**6, "wgmma16")])
def test_decode_streams_and_prefill_uses_wgmma(m, family):
    assert plan.look_up(choose_kernels(H100, shape("w4a16")), m).instance.family == family


@pytest.mark.parametrize(
    ("scheme", "options", "family"),
    [
        ("w4a8-int8", {"zeros": torch.int8}, "wgmma8"),
        ("w4a8-fp8", {"zeros": torch.int8, "group_size": 64}, "wgmma8"),
        ("w4a8-int8", {"group_size": 64}, "wgmma16"),
        ("w4a8-fp8", {"group_size": 32}, "wgmma16"),
    ],
)
def test_which_w4a8_weights_get_the_8_bit_tensor_cores(scheme, options, family):
    assert plan.look_up(choose_kernels(H100, shape(scheme, **options)), 4096).instance.family == family


def test_a_narrow_layer_splits_k_to_fill_the_gpu():
    assert plan.look_up(choose_kernels(H100, shape("w4a16", 512, 16384)), 64).splits >= 4


@pytest.mark.parametrize("gpu", [H100, A100])
def test_one_token_needs_no_kernel_before_the_gemm(gpu):
    ordered = shape_of(layout_of("w4a16"), 4096, gpu, has_order=True)
    assert plan.look_up(choose_kernels(gpu, ordered), 1).family.gathers
    assert not any(
        kernel.family.gathers for kernel in usable_kernels(gpu, shape_of(layout_of("w4a16"), 4096, gpu)).values()
    )
    assert plan.look_up(choose_kernels(gpu, shape_of(layout_of("w4a8-int8", 576, 1536), 1536, gpu)), 1).family.quantizes


@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (3584, 18944)])
@pytest.mark.parametrize("m", [1, 8])
def test_in_a_step_two_ctas_of_one_wave_cannot_share_an_sm(n, k, m):
    weight = shape("w4a16", n, k)
    kernel = plan.look_up(choose_kernels(H100, weight, in_step=True), m)
    assert kernel.tiles(weight, m) * kernel.splits <= H100.sm_count
    assert footprint(kernel, H100, weight, m).residents == 1


def test_a_short_last_wave_splits_k_but_never_for_experts():
    weight = shape("w4a8-int8", 5120, 13824)
    kernel = plan.look_up(choose_kernels(H100, weight), 1024)
    assert kernel.last_wave_splits > 1 and kernel.tiles(weight, 1024) % H100.sm_count < H100.sm_count / 2
    assert all(one.last_wave_splits == 1 for one in expert_plans.routable_kernels(H100, weight))


def test_a_plan_is_looked_up_by_its_ranges():
    kernels = usable_kernels(H100, shape("w4a16"))
    small, large = kernels["stream-32x8-w8"], kernels["wgmma16-128x128-k2-solo"]
    ranges = [(1, small), (9, large)]
    assert [plan.look_up(ranges, m) for m in (8, 9)] == [small, large]
    assert plan.encode(ranges) == "1 stream_32x8 8 1 2 1 1;9 wgmma16_128 8 2 1 1 1"


@pytest.mark.parametrize(("m", "family"), [(1, "fused"), (8, "fused"), (16, "swapped"), (4096, "unswapped")])
def test_fp8_swaps_its_operands_for_small_m_only(m, family):
    assert plan.look_up(choose_kernels(H100, shape("fp8-block")), m).instance.family == family


def test_other_gpus_are_told_what_they_lose():
    fp8, int4 = (make_case(16, 128, "cpu", scheme=scheme).layer.packed.layout for scheme in ("fp8-block", "w4a16"))
    assert plan.notice(H100, fp8) is plan.notice(RTX_4090, fp8) is plan.notice(A100, int4) is None
    assert "weight-only" in plan.notice(A100, fp8)
    assert "QLINEAR_ARCHS" in plan.notice(RTX_4090._replace(architecture="80"), fp8)


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a8-fp8"])
@pytest.mark.parametrize("n", [20480, 22016, 37888])
def test_wide_layers_leave_no_room_for_their_ctas_to_pile_up_behind_the_quantizer(scheme, n):
    """Two persistent CTAs on one SM each take all their tiles at half speed."""
    weight = shape(scheme, n)
    for m in (32, 48, 64):
        kernel = plan.look_up(choose_kernels(H100, weight), m)
        assert kernel.tiles(weight, m) <= H100.sm_count or footprint(kernel, H100, weight, m).residents == 1


@pytest.mark.parametrize("gpu", GPUS)
def test_experts_get_wider_tiles_as_their_tokens_grow(gpu, scheme):
    ranges = expert_plans.choose_kernels(gpu, shape_of(layout_of(scheme, 1536, 2048), 2048, gpu), 128)
    assert ranges[0][0] == 1 and ranges[0][1].tokens <= 16 < ranges[-1][1].tokens
    assert ranges[-1][1].splits == 1


@pytest.mark.parametrize(("pairs", "experts", "tokens"), [(8, 128, 8), (1024, 128, 8), (4096, 64, 64), (8192, 8, 256)])
def test_the_expected_tiles_are_those_of_random_routings(pairs, experts, tokens):
    counts = [torch.randint(experts, (pairs,)).bincount() for _ in range(50)]
    mean = sum(float((one / tokens).ceil().sum()) for one in counts) / len(counts)
    assert expert_plans.Load(None, experts, pairs).token_tiles(tokens) == pytest.approx(mean, rel=0.06)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("experts", [1, 2, 5, 1024])
def test_any_count_of_experts_gets_a_plan_for_any_count_of_pairs(gpu, experts):
    shape = shape_of(layout_of("w4a16", 96, 40), 40, gpu)
    ranges = expert_plans.choose_kernels(gpu, shape, experts)
    assert ranges[0][0] == 1 and {kernel for _, kernel in ranges} <= set(expert_plans.routable_kernels(gpu, shape))
