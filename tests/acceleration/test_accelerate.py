import copy
import functools
import gc
import pickle
import threading
import warnings

import pytest
import torch
import transformers

import qlinear
from acceleration.twins import GREEDY, PADDED, assert_follows, cache_of, generate, pair
from qlinear.acceleration.buffers import span_for
from tiny_checkpoints import TOKENS, assert_same_layers, distance, float_model, logits

pytestmark = pytest.mark.filterwarnings("ignore:qlinear. accelerate gains nothing", "ignore:.*past_key_values")


@pytest.mark.parametrize("scheme", [None, "w4a16", "nvfp4"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_logits_match_the_plain_model(device, scheme, attention, steps):
    plain, fast = pair(device, "qwen2", scheme, attn_implementation=attention)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "qlinear: accelerate")
        for mask in (None, PADDED):
            assert_follows(plain, generate(fast, mask=mask), mask)
    assert len(steps) == 2 * 5


def test_prompts_and_batches_change_and_outgrow_the_buffers(device, recordings):
    plain, fast = pair(device)
    for batch, length in [(1, 1), (1, 253), (1, 7), (3, 40), (1, 510), (5, 300)]:
        mask = (torch.arange(length) >= 9 * torch.arange(batch)[:, None]).long()
        assert_follows(plain, generate(fast, torch.randint(3, 96, (batch, length)), mask), mask)
    assert len(recordings) == 6  # a prompt of one token; of one sequence and of several, prompts and steps; a long one


@pytest.mark.parametrize("scheme", ["w4a16", "fp8-tensor"])
def test_padding_a_prompt_for_its_graph_changes_nothing(scheme):
    plain, fast = pair("cpu", scheme=scheme)
    assert distance(*(generate(model, max_new_tokens=1, min_new_tokens=1).logits[0] for model in (fast, plain))) < 1e-5


def test_a_window_keeps_its_buffers_short(device, short_spans):
    plain, fast = pair(device, "mistral", sliding_window=5)
    output = generate(fast, TOKENS[:, :2], max_new_tokens=60)
    assert_follows(plain, output)
    assert cache_of(output).layers[0].keys.untyped_storage().nbytes() == 2 * 2 * (5 + 8) * 32 * fast.dtype.itemsize


def test_a_window_that_only_the_cache_keeps_to(short_spans):
    plain, fast = pair("cpu", sliding_window=15)
    expected, found = (torch.stack(generate(model, max_new_tokens=12).logits) for model in (plain, fast))
    assert distance(found, expected) < 1e-5


@pytest.mark.gpu
def test_steps_start_early_and_change_nothing(early_starts, short_spans):
    plain, fast = pair("cuda")
    first = generate(fast, mask=PADDED, max_new_tokens=10)
    early_starts.clear()
    again = generate(fast, mask=PADDED, max_new_tokens=10)
    assert len(early_starts) == 7 and torch.equal(torch.stack(again.logits), torch.stack(first.logits))

    stop, early = int(first.sequences[0, 14]), len(early_starts)
    stopped = generate(fast, TOKENS[:1], eos_token_id=stop, min_new_tokens=0)
    assert stopped.sequences.shape[1] <= 15
    longer = torch.cat([stopped.sequences[:, :-1].cpu(), TOKENS[:1, :1]], dim=1)  # another token than the guess
    assert_follows(plain, generate(fast, longer, past_key_values=cache_of(stopped)))
    assert len(early_starts) > early


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["input_ids", "position_ids", "attention_mask"])
def test_a_step_that_started_on_other_inputs_runs_again(name, early_starts):
    def meddling(model):
        prepare = model.prepare_inputs_for_generation

        @functools.wraps(prepare)
        def changed(tokens, **keywords):
            inputs = prepare(tokens, **keywords)
            if tokens.shape[1] == 15:
                inputs[name] = inputs[name].clone()
                inputs[name][:, :9] = 0
            return inputs

        model.prepare_inputs_for_generation = changed
        return model

    plain, fast = map(meddling, pair("cuda"))
    expected = generate(plain)
    found = generate(fast, prefix_allowed_tokens_fn=lambda row, text: [int(expected.sequences[row, len(text)])])
    assert early_starts and distance(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-2


def test_padding_on_the_right_gives_the_plain_models_logits(device):
    plain, fast = pair(device)
    found, expected = (generate(model, mask=PADDED.flip(1)).logits[0] for model in (fast, plain))
    assert distance(found, expected) < (1e-5 if device == "cpu" else 1e-2)


def test_spans_are_few_and_waste_little():
    assert all(length <= span_for(length) <= max(length + 255, 1.5 * length) for length in range(1, 70000, 7))
    assert len({span_for(length) for length in range(1, 2**17)}) < 20


def test_sampling_stop_tokens_and_streamers(device):
    plain, fast = pair(device)
    assert_follows(plain, generate(fast, do_sample=True, temperature=2.0))

    class Collector(list):
        put, end = list.append, lambda self: None

    new = generate(fast, TOKENS[:1]).sequences[0, 12:].tolist()
    streamer, stop = Collector(), new[3]
    stopped = generate(fast, TOKENS[:1], eos_token_id=stop, min_new_tokens=0, streamer=streamer).sequences[0, 12:]
    assert stopped.tolist() == new[: new.index(stop) + 1] == [int(token) for token in streamer[1:]]


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 5}], ids=str
)
def test_other_ways_to_generate(options, steps):
    plain, fast = pair("cpu")
    assert torch.equal(*(generate(model, TOKENS[:1], **options).sequences for model in (plain, fast))) and steps


def test_a_returned_cache_survives_other_calls_and_continues(device):
    plain, fast = pair(device)
    first = generate(fast)
    keys = cache_of(first).layers[1].keys.clone()
    with torch.inference_mode():
        generate(fast, TOKENS.flip(1))
    assert torch.equal(cache_of(first).layers[1].keys, keys)
    longer = torch.cat([first.sequences.cpu(), TOKENS[:, :3]], dim=1)
    assert_follows(plain, generate(fast, longer, past_key_values=cache_of(first)))


def test_a_sequence_of_nans_spoils_no_later_one(device):
    plain, fast = pair(device)
    nans = torch.full((2, 30, 128), torch.nan, device=device, dtype=fast.dtype)
    fast.generate(inputs_embeds=nans, **GREEDY)
    assert_follows(plain, generate(fast))


def test_threads_share_a_model(device):
    plain, fast = pair(device)
    generate(fast)
    outputs = []
    work = [threading.Thread(target=lambda i=i: outputs.append(generate(fast, TOKENS + i))) for i in (-1, 0)]
    for action in ("start", "join"):
        for thread in work:
            getattr(thread, action)()
    assert len(outputs) == 2
    for output in outputs:
        assert_follows(plain, output)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"output_hidden_states": True}, "sets output_hidden_states"),
        ({}, {"use_cache": False}, "sets use_cache"),
        ({}, {"cache_implementation": "static", "disable_compile": True}, "default cache"),
        ({"intermediate_size": 200}, {}, None),
    ],
)
def test_what_it_cannot_speed_up_works_with_one_notice(device, changes, options, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain, fast = pair(device, **changes)
        for _ in range(2):
            assert_follows(plain, generate(fast, **options))
    assert sum((cause or "gate_proj, up_proj stay separate") in str(one.message) for one in caught) == 1


def test_a_config_without_a_cache_gets_none(device):
    _, fast = pair(device, use_cache=False)
    with torch.no_grad(), pytest.warns(UserWarning, match="the config sets use_cache"):
        assert fast(torch.ones(1, 3, dtype=torch.long, device=device)).past_key_values is None


def test_a_replaced_forward_is_not_passed_over():
    model = float_model()
    own = model.forward

    @functools.wraps(own)
    def favour_seven(*arguments, **keywords):
        output = own(*arguments, **keywords)
        output.logits[..., 7] += 100
        return output

    model.forward = favour_seven
    with pytest.warns(UserWarning, match="its forward has been replaced"):
        qlinear.accelerate(model)
    assert (generate(model).sequences[:, 12:] == 7).all()


def test_later_changes_to_the_model_take_effect(device):
    plain, fast = pair(device, scheme=None)
    generate(fast)

    def change_both(change):
        for model in (plain, fast):
            change(model)
        assert_follows(plain, generate(fast))

    change_both(lambda model: qlinear.quantize_model(model, "w8a16"))
    other = copy.deepcopy(plain.state_dict())
    other["model.layers.0.self_attn.v_proj.codes"].copy_(other["model.layers.1.self_attn.v_proj.codes"])
    change_both(lambda model: model.load_state_dict(other))
    with pytest.warns(UserWarning, match="up_proj has a hook"):
        change_both(lambda model: model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *a: a[-1] * 3))


def test_gradients_still_flow(device):
    gradients = []
    with pytest.warns(UserWarning, match="gradients"):
        for model in pair(device):
            model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
            gradients.append(model.model.embed_tokens.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("scheme", [None, "w4a16", "fp8-tensor"])
def test_saving_and_copying_keep_the_original_modules(device, scheme, tmp_path):
    plain, fast = pair(device, "qwen2", scheme, **{"hidden_size": 256, "intermediate_size": 256})
    generate(fast)
    assert fast.state_dict().keys() == plain.state_dict().keys()
    fast.save_pretrained(tmp_path)
    load = qlinear.from_pretrained if scheme else transformers.AutoModelForCausalLM.from_pretrained
    loaded = load(tmp_path, device_map=device).to(plain.dtype)  # the cast reaches the rotary frequencies too
    assert torch.equal(logits(loaded), logits(plain))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert twin.forward.model is twin and torch.equal(logits(twin), logits(fast))
        if scheme:
            assert_same_layers(twin, plain)


@pytest.mark.gpu
def test_it_keeps_one_copy_of_the_weights_and_none_once_moved():
    generate(pair("cuda")[1])  # so that the libraries have their workspaces
    gc.collect()
    empty = torch.cuda.memory_allocated()
    model = float_model(hidden_size=1024, intermediate_size=4096, num_attention_heads=8).to("cuda", torch.float16)
    qlinear.quantize_model(model, "w4a16")
    size = torch.cuda.memory_allocated() - empty
    with torch.no_grad():
        qlinear.accelerate(model)(TOKENS.cuda())
    assert torch.cuda.memory_allocated() - empty < 1.1 * size
    generate(model)
    model.cpu()
    gc.collect()
    assert torch.cuda.memory_allocated() - empty < 0.02 * size


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["w4a16", "fp8-block"])
def test_the_stock_static_cache_compiles_without_a_break(scheme):
    with torch.random.fork_rng():  # so that both get the same weights
        floats, _ = pair("cuda", scheme=None)
    plain, _ = pair("cuda", scheme=scheme)
    options = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(fullgraph=True)}
    output = generate(plain, **options)
    assert hasattr(plain, "_compiled_call")
    if scheme == "w4a16":
        return assert_follows(plain, output)
    # A last bit before a layer can flip an FP8 code. So the compiled model must be as near to the float one as eager.
    found = torch.stack(output.logits, dim=1)
    with torch.no_grad():
        exact, eager = (one(output.sequences[:, :-1]).logits[:, -found.shape[1] :].float() for one in (floats, plain))
    assert distance(found, eager) < distance(eager, exact) < 0.3
    assert distance(found, exact) < 1.25 * distance(eager, exact)


def test_padding_is_hidden_from_attention_that_looks_ahead():
    plain, fast = pair("cpu", is_causal=False)
    assert distance(*(torch.stack(generate(model).logits) for model in (fast, plain))) < 1e-5


def test_attention_that_counts_back_from_its_keys_takes_the_plain_path(captures):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_layers": 2, "num_heads": 2, "window_size": 4}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global", "local"], 1]], initializer_range=0.1)
    plain = transformers.GPTNeoForCausalLM(config).eval()
    with pytest.warns(UserWarning, match="takes the length of its keys"):
        assert_follows(plain, generate(qlinear.accelerate(copy.deepcopy(plain))))
    assert not captures


@torch.no_grad()
def test_one_record_serves_any_count_of_logits(device, recordings):
    plain, fast = pair(device)
    for kept in (2, 5, 12, 20):
        found, expected = (model(TOKENS.to(device), logits_to_keep=kept).logits for model in (fast, plain))
        assert found.shape == expected.shape and distance(found, expected) < (1e-5 if device == "cpu" else 1e-2)
    assert len(recordings) == 1


def test_moving_the_model_to_where_it_is_costs_no_recording(device, recordings):
    plain, fast = pair(device, scheme="mxfp4")
    for _ in range(2):
        assert_follows(plain, generate(fast.to(device).eval()))
    assert len(recordings) == 2


def test_a_model_that_keeps_changing_is_recorded_again_once_it_has_settled(recordings, steps, monkeypatch):
    monkeypatch.setattr(qlinear.acceleration.model, "SETTLED_CALLS", 10)
    plain, fast = pair("cpu")
    with pytest.warns(UserWarning, match="keeps changing"):
        for epsilon in range(8):
            plain.model.norm.variance_epsilon = fast.model.norm.variance_epsilon = 1.0 + epsilon
            assert_follows(plain, generate(fast, min_new_tokens=2, max_new_tokens=2))
    assert len(recordings) <= 2 * 4
    steps.clear()
    assert_follows(plain, generate(fast, min_new_tokens=12, max_new_tokens=12))
    assert steps


def test_a_tied_weight_stays_one_tensor():
    plain = float_model(initializer_range=0.1)
    plain.model.layers[1].mlp.up_proj.weight = plain.model.layers[0].mlp.up_proj.weight
    generate(fast := qlinear.accelerate(copy.deepcopy(plain)))
    for model in (plain, fast):
        model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    assert_follows(plain, generate(fast))


@pytest.mark.gpu
def test_two_models_take_turns_though_their_steps_start_in_vain():
    pairs = [pair("cuda", scheme=None) for _ in range(2)]
    enough = [lambda tokens, _: torch.full_like(tokens[:, 0], tokens.shape[1] > 14, dtype=torch.bool)]
    outputs = [(plain, generate(fast, stopping_criteria=enough)) for _ in range(3) for plain, fast in pairs]
    for plain, output in outputs:
        assert_follows(plain, output)
