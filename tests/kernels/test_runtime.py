"""The op among the rest of torch: strides, streams, devices, graphs, the compiler."""

import hashlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from helpers import SCHEMES, activations, every_family, every_instance, make_case
from qlinear.kernels import ops

gpu = pytest.mark.gpu
BF16 = torch.bfloat16


def op_arguments(layer, x):
    weights = (layer.codes, layer.groups, layer.channels, layer.columns, layer.input_range)
    return (x, *weights, layer.bias, layer._layout_text, layer._plan)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (), (2, 3), (1, 1, 1)], ids=str)
def test_leading_dimensions(device, shape, variant):
    case = make_case(256, 256, device, bias=BF16, **variant)
    for kernel in every_instance(case.layer):
        case.check(torch.randn(*shape, 256, device=device, dtype=BF16), label=kernel)


VIEWS = {
    "first columns": lambda flat: flat[:960].view(5, 192)[:, :128],
    "odd row stride": lambda flat: flat[:655].view(5, 131)[:, :128],
    "transposed": lambda flat: flat[:640].view(128, 5).T,
    "every other column": lambda flat: flat[:1280].view(5, 256)[:, ::2],
    "expanded row": lambda flat: flat[:128].expand(5, 128),
    "expanded column": lambda flat: flat[:5, None].expand(5, 128),
    "overlapping rows": lambda flat: flat.as_strided((5, 128), (8, 1)),
    "misaligned": lambda flat: flat[1:513].view(4, 128),
    "last tokens": lambda flat: flat[:1536].view(3, 4, 128)[:, -1:],
    "sliced batch": lambda flat: flat[:1536].view(3, 4, 128)[:, 1:3],
    "swapped batch": lambda flat: flat[:1536].view(3, 4, 128).transpose(0, 1),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input(device, view, variant):
    case = make_case(48, 128, device, **variant)
    flat = torch.randn(2048, device=device, dtype=BF16)
    x, original = VIEWS[view](flat), flat.clone()
    for kernel in every_instance(case.layer):
        y = case.layer(x)
        assert y.is_contiguous() and torch.equal(y, case.layer(x.clone(memory_format=torch.contiguous_format))), kernel
        case.check(x, y, kernel)
    assert torch.equal(flat, original)


def test_memory_beside_a_short_row_is_never_multiplied(device, scheme):
    case = make_case(48, 72, device, scheme=scheme)
    x = torch.full((9, 256), torch.nan, device=device, dtype=BF16)[:, :72].normal_()
    case.check_each(x, every_instance)


@pytest.mark.parametrize(("shape", "dtype"), [((0,), BF16), ((3,), torch.float16), ((2, 70), BF16)], ids=str)
def test_opcheck(device, variant, shape, dtype):
    layer = make_case(72, 200, device, bias=torch.float32, **variant).layer
    x = torch.randn(*shape, 200, device=device, dtype=dtype)
    assert set(torch.library.opcheck(ops.linear, op_arguments(layer, x)).values()) == {"SUCCESS"}


def test_compile_traces_once_and_picks_the_kernel_at_run_time(device, variant):
    torch.compiler.reset()
    layer = make_case(512, 1024, device, bias=BF16, **variant).layer
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    compiled(torch.randn(512, 1024, device=device, dtype=BF16))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 7, 100, 512):
            x = torch.randn(m, 1024, device=device, dtype=BF16)
            assert torch.equal(compiled(x), layer(x))


def test_guards_are_few_and_can_be_skipped(device):
    """They run before every decode step. One on an attribute of the wrong type costs a model a millisecond."""
    layer = make_case(64, 128, device).layer

    def call(x):
        return layer(x)

    torch.compiler.reset()
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=True):
        torch.compile(call, fullgraph=True, backend="eager")(torch.ones(1, 128, device=device, dtype=BF16))
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(call)
    guards = str(entry.guard_manager)
    assert set(re.findall(r"QuantLinear'>, tag_safe=\((\w+)", guards)) == {"True"}
    assert 0 < len(re.findall(r"EQUALS_MATCH: L\['layer'\]", guards)) <= 4


def test_layers_with_like_tensors_share_compiled_code_only_if_their_schemes_match(device):
    schemes = ("w4a16", "w4a16", "w4a8-int8")
    first, twin, other = (make_case(64, 128, device, scheme=scheme).layer for scheme in schemes)
    x = torch.randn(3, 128, device=device, dtype=BF16)
    torch.compiler.reset()
    call = torch.compile(lambda layer: layer(x), fullgraph=True, backend="aot_eager")
    assert torch.equal(call(first), first(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(call(twin), twin(x))
    assert torch.equal(call(other), other(x))


@gpu
def test_the_named_kernel_is_the_one_that_runs(scheme):
    layer = make_case(1024, 1024, "cuda", scheme=scheme).layer
    x = torch.randn(3, 1024, device="cuda", dtype=BF16)
    expected = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in every_instance(layer):
            layer(x)
            expected.append(getattr(layer._kernels_by_name().get(layer.kernel_for(x)), "instance", None))
        torch.cuda.synchronize()
    events = sorted(
        (event for event in profile.events() if re.search("qlinear.*::(expand_)?kernel<", event.name)),
        key=lambda event: event.time_range.start,
    )
    for event, instance in zip(events, expected, strict=True):
        if instance is None:
            assert "expand_kernel" in event.name
            continue
        sizes = f", {instance.channels}, {instance.tokens},"
        pattern = {
            "mma16": f"ScaledStrip<.*{sizes}",
            "widened": f"WidenedStrip<.*{sizes}",
            "mma8": f"(Int4|Plain)Strip<.*{sizes}",
            "fused": f"Config<.*Form.0{sizes}",
            "gathered": f"Config<.*Form.1{sizes}",
            "stream": f"Config<.*Form.2{sizes}",
            "stream8": f"Config<.*Form.4{sizes}",
            "wgmma16": f"Wgmma16<.*, {instance.tokens},",
            "wgmma8": f"Wgmma8<.*, {instance.tokens},",
            "swapped": f"Scaled<.*Side.0, {instance.tokens},",
            "unswapped": f"Scaled<.*Side.1, {instance.channels}, {instance.tokens // 128},",
        }
        assert re.search(pattern[instance.family], event.name)


@gpu
def test_graph_replays_follow_the_input(variant):
    layer = make_case(512, 1024, "cuda", **variant).layer
    x = torch.randn(1, 1024, device="cuda", dtype=BF16)
    for kernel in every_instance(layer):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = layer(x)
        layer(torch.randn(300, 1024, device="cuda", dtype=BF16))
        x.normal_()
        for _ in range(100):
            graph.replay()
        assert torch.equal(y, layer(x)), kernel


@gpu
@pytest.mark.parametrize("m", [1, 40])
def test_a_kernel_that_starts_early_waits_for_its_input(m, variant):
    layer = make_case(2048, 2048, "cuda", scales=lambda shape: torch.full(shape, 1 / 210), **variant).layer
    x = torch.randn(m, 2048, device="cuda", dtype=BF16)
    for kernel in every_instance(layer):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            chained = x
            for _ in range(8):
                chained = layer(chained)
        serial = x.normal_()
        graph.replay()
        for _ in range(8):
            torch.cuda.synchronize()
            serial = layer(serial)
        assert torch.equal(chained, serial), kernel


@gpu
def test_work_goes_to_the_current_stream(variant):
    case = make_case(256, 512, "cuda", **variant)
    x, fresh = torch.zeros(4, 512, device="cuda", dtype=BF16), torch.randn(4, 512, device="cuda", dtype=BF16)
    for kernel in every_instance(case.layer):
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(3 * 10**6)
            y = case.layer(x.copy_(fresh))
        torch.cuda.synchronize()
        case.check(fresh, y, kernel)


@gpu
def test_two_streams_share_a_layer(scheme):
    layer = make_case(256, 8192, "cuda", scheme=scheme).layer
    inputs = torch.randn(2, 1, 8192, device="cuda", dtype=BF16)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for kernel in every_family(layer):
        serial = torch.stack([layer(x) for x in inputs])
        torch.cuda.synchronize()
        outputs = []
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(3 * 10**7)  # holds the calls back, so that the two streams really overlap
                outputs.append(torch.stack([layer(x) for _ in range(1000)]))
        torch.cuda.synchronize()
        assert (torch.stack(outputs) == serial[:, None]).all(), kernel


@gpu
def test_a_new_thread_can_call_the_layer():
    layer = make_case(256, 512, "cuda").layer
    x = torch.randn(70, 512, device="cuda", dtype=BF16)
    for kernel in every_instance(layer):
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(layer(x), pool.submit(layer, x).result()), kernel


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_on_another_gpu_than_the_current(scheme):
    case = make_case(256, 512, "cuda:1", scheme=scheme)
    for kernel in every_instance(case.layer):
        case.check(torch.randn(5, 512, device="cuda:1", dtype=BF16), label=kernel)
        assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="cuda:0 but the layer is on cuda:1"):
        case.layer(torch.randn(5, 512, device="cuda:0", dtype=BF16))


@gpu
@pytest.mark.parametrize(("layer_device", "x_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_input_on_another_device_is_refused(layer_device, x_device):
    with pytest.raises(ValueError, match=f"input is on {x_device}.* layer is on {layer_device}"):
        make_case(16, 128, layer_device).layer(torch.ones(128, device=x_device, dtype=BF16))


@gpu
@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (1, lambda codes: codes[:1], "codes should hold"),
        (2, lambda groups: groups.cpu(), "groups is not on the input's device"),
        (7, lambda layout: layout.replace("32", "48", 1), "should hold"),
        (7, lambda layout: layout[:-2], "malformed layout"),
        (8, lambda plan: "", "no kernel for this M"),
        (8, lambda plan: "1 unheard_of 4 1 1 1 1", "this build lacks"),
        (8, lambda plan: "1 stream_32x8 8 1 1 1", "malformed plan"),
        (8, lambda plan: "1 stream_32x8 64 1 1 1 1", "bad launch"),
    ],
)
def test_the_op_checks_what_it_would_index(position, spoil, message):
    arguments = list(op_arguments(make_case(32, 256, "cuda").layer, torch.ones(1, 256, device="cuda", dtype=BF16)))
    arguments[position] = spoil(arguments[position])
    with pytest.raises(RuntimeError, match=message):
        ops.linear(*arguments)


@gpu
def test_running_out_of_memory_is_torchs_usual_recoverable_error():
    case = make_case(4096, 128, "cuda")
    x = torch.randn(1, 128, device="cuda", dtype=BF16)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        case.layer(x.expand(2**28, 128))
    case.check(x)


def digest_of_repeated_calls():
    torch.manual_seed(0)
    x = torch.randn(1, 8192, device="cuda", dtype=BF16)
    digest = hashlib.sha256()
    for scheme in SCHEMES:
        layer = make_case(256, 8192, "cuda", scheme=scheme).layer
        for kernel in every_family(layer):
            outputs = torch.cat([layer(x) for _ in range(200)]).view(torch.int16).cpu()
            assert (outputs == outputs[0]).all(), kernel
            digest.update(outputs.numpy().tobytes())
    return digest.hexdigest()


@gpu
def test_same_bits_on_every_call_and_in_another_process():
    program = f"import sys; sys.path[:0] = {[str(Path(__file__).parent), *sys.path]}; import test_runtime as tests"
    other = subprocess.check_output([sys.executable, "-c", f"{program}; print(tests.digest_of_repeated_calls())"])
    assert other.decode().strip() == digest_of_repeated_calls()


@gpu
def test_a_row_keeps_its_bits_in_any_batch_under_a_forced_fused_kernel(scheme):
    """Without forcing, M picks the kernel, and rows agree only within the bound of Case.check."""
    case = make_case(256, 8192, "cuda", scheme=scheme)
    x = activations(300, 8192, device="cuda", dtype=torch.float16)
    for kernel in every_instance(case.layer):
        whole = case.layer(x)
        for m in (1, 17, 201):
            part = case.layer(x[-m:])
            case.check(x[-m:], part, kernel)
            assert kernel in (None, "expanded") or torch.equal(part, whole[-m:]), kernel
