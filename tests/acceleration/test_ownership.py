"""What a caller holds stays as it is, and what a caller lets go of is freed."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from acceleration.twins import assert_follows, cache_of, generate, pair
from tiny_checkpoints import TOKENS, logits

pytestmark = pytest.mark.filterwarnings("ignore:qlinear. accelerate gains nothing", "ignore:.*past_key_values")

HOLDERS = {
    "keys": lambda cache: cache.layers[0].keys,
    "values": lambda cache: cache.layers[1].values,
    "slice": lambda cache: cache.layers[1].keys[1, :, -2:],
    "detached": lambda cache: cache.layers[0].values.detach(),
    "dlpack": lambda cache: torch.from_dlpack(cache.layers[0].keys),
    "shallow copy": lambda cache: copy.copy(cache),
    "copy of a layer": lambda cache: copy.copy(cache.layers[0]),
}


def tensor_in(held):
    return held if isinstance(held, torch.Tensor) else getattr(held, "layers", [held])[0].keys


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("keeps_cache", [False, True])
@pytest.mark.parametrize("holder", HOLDERS)
def test_what_was_taken_from_a_cache_survives_the_next_sequence(device, holder, keeps_cache):
    plain, fast = pair(device)
    cache = cache_of(generate(fast))
    held = HOLDERS[holder](cache)
    expected = tensor_in(held).clone()
    if not keeps_cache:
        del cache
    assert_follows(plain, generate(fast, TOKENS.flip(1)))
    assert torch.equal(tensor_in(held), expected)


@pytest.mark.parametrize("cropped", [0, 4])
def test_a_view_survives_as_its_cache_continues(device, cropped):
    plain, fast = pair(device)
    first = generate(fast)
    cache = cache_of(first)
    held = cache.layers[0].keys
    expected = held.clone()
    if cropped:
        cache.crop(-cropped)
    text = torch.cat([first.sequences[:, : cache.get_seq_length()].cpu(), TOKENS[:, :3]], dim=1)
    assert_follows(plain, generate(fast, text, past_key_values=cache))
    assert torch.equal(held, expected)


def test_two_caches_that_share_their_past_continue_apart(device):
    plain, fast = pair(device)
    first = generate(fast)
    caches = [cache_of(first), copy.copy(cache_of(first))]
    caches[1].layers = [copy.copy(layer) for layer in caches[0].layers]
    texts = [torch.cat([first.sequences.cpu(), TOKENS[:, index : index + 2]], dim=1) for index in (0, 2)]
    for index in (0, 1, 0, 1):
        output = generate(fast, texts[index], past_key_values=caches[index])
        assert_follows(plain, output)
        texts[index] = output.sequences


@pytest.mark.parametrize(
    "options", [{}, {"return_dict_in_generate": False}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_a_loop_of_calls_captures_nothing_again(device, options, captures, no_collector):
    _, fast = pair(device)
    prompt = TOKENS[:1].repeat(1, 2)
    outputs = [generate(fast, prompt, **options)]
    first = len(captures)
    for _ in range(2):
        outputs.append(generate(fast.train().eval(), prompt, **options))
    assert len(captures) == first <= 1


@pytest.mark.parametrize("scheme", [None, "w4a16"])
def test_deleting_the_model_frees_it_without_the_collector(device, scheme, no_collector):
    fast = pair(device, "qwen3", scheme)[1]
    generate(fast)
    generate(fast, torch.randint(3, 96, (2, 600)))
    modules = [weakref.ref(module) for module in fast.modules()]
    pasts = [one.memory for shelf in fast.forward._paths.replay._shelves.values() for one in shelf.buffers.values()]
    storages = [StorageWeakRef(one.untyped_storage()) for one in (*fast.parameters(), *fast.buffers(), *pasts)]
    del fast, pasts
    assert [type(module()) for module in modules if module() is not None] == []
    assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_outlives_the_original_and_is_freed_too(clone, no_collector, steps):
    plain, fast = pair("cpu")
    twin = clone(fast)
    del fast
    assert_follows(plain, generate(twin.to("cpu")))
    assert len(steps) == 5
    reference = weakref.ref(twin)
    del twin
    assert reference() is None


def test_forward_keeps_its_signature_and_says_when_its_model_is_gone():
    plain, fast = pair("cpu")
    forward = fast.forward
    assert inspect.signature(forward) == inspect.signature(plain.forward)
    del fast
    with pytest.raises(ReferenceError, match="Keep the model itself"):
        forward(TOKENS)


def test_the_whole_model_still_compiles():
    plain, fast = pair("cpu", scheme=None)
    assert torch.equal(logits(torch.compile(fast, backend="eager", fullgraph=True)), logits(plain))
