"""Runs vLLM's own models, loader and sharding on plain PyTorch and gloo, which need none of vLLM's kernels.

So the plugin is tested on a CPU, and with several ranks on one GPU. It replaces vLLM's platform, and so needs a
process of its own:  python plain_host.py JOBS.json RANK
"""

import json
import sys
import traceback
from pathlib import Path

import torch
import vllm.platforms
from vllm.platforms.interface import Platform, PlatformEnum

JOBS, RANK = Path(sys.argv[1]), int(sys.argv[2])
ORDER = json.loads(JOBS.read_text())


class PlainPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = ORDER["device"]
    dispatch_key, dist_backend, simple_compile_backend = device_type.upper(), "gloo", "eager"

    @classmethod
    def get_attn_backend_cls(cls, *arguments, **keywords):
        return f"{__name__}.PlainBackend"

    @classmethod
    def use_custom_op_collectives(cls):
        return False

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.custom_ops = ["none"]


vllm.platforms.current_platform = PlainPlatform()

from vllm import EngineArgs, _custom_ops, distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder  # noqa: E402

from qlinear.plugins.vllm import log, register  # noqa: E402


class PlainImpl(AttentionImpl):
    def __init__(self, heads, head_size, scale, *arguments, sinks=None, **keywords):
        self.scale, self.sinks = scale, sinks

    def forward(self): ...


class PlainBackend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    supports_kv_cache_dtype = staticmethod(lambda _: True)
    get_impl_cls = staticmethod(lambda: PlainImpl)
    get_builder_cls = staticmethod(lambda: AttentionMetadataBuilder)


def attend(layer, *projections, **keywords):
    """Over one whole sequence, which is shorter than any window."""
    counts = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    q, k, v = (
        part.float().reshape(len(part), count, -1).transpose(0, 1).repeat_interleave(layer.num_heads // count, 0)
        for part, count in zip(projections, counts, strict=True)
    )
    scores = q @ k.mT * layer.impl.scale + q.new_full((q.shape[1],) * 2, -torch.inf).triu(1)
    totals = scores.logsumexp(-1, keepdim=True)
    totals = totals if layer.impl.sinks is None else totals.logaddexp(layer.impl.sinks.float()[:, None, None])
    return ((scores - totals).exp() @ v).transpose(0, 1).flatten(1).to(projections[0].dtype)


def topk_softmax(weights, index, unused, logits, renormalize=False, *arguments, **keywords):
    best = logits.float().softmax(-1).topk(index.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    index.copy_(best.indices)


def run(folder, options):
    ranks = {"tensor_parallel_size": ORDER["ranks"], "distributed_executor_backend": "mp"}
    usual = {"quantization": "qlinear", "enforce_eager": True, "skip_tokenizer_init": True, "max_model_len": 64}
    config = EngineArgs(folder, **usual | ranks | options).create_engine_config()
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(ORDER["ranks"], RANK, f"file://{JOBS}.store", 0, "gloo")
        distributed.initialize_model_parallel(ORDER["ranks"])
        try:
            model = get_model(vllm_config=config)
            texts = torch.tensor(ORDER["texts"], device=ORDER["device"])
            places = torch.arange(texts.shape[1], device=texts.device)
            with torch.inference_mode(), set_forward_context(None, config, num_tokens=len(places)):
                logits = torch.cat([model.compute_logits(model(tokens, places)) for tokens in texts])
        finally:
            distributed.destroy_model_parallel()
    key_scales = [float(layer._k_scale) for layer in model.modules() if isinstance(layer, Attention)]
    ours = [*model.modules(), *(getattr(getattr(one, "quant_method", 0), "experts", 0) for one in model.modules())]
    invariant = {(type(one).__name__, one.batch_invariant) for one in ours if hasattr(one, "batch_invariant")}
    return {
        "invariant": invariant,
        "logits": logits,
        "key scales": key_scales,
        "digest": config.additional_config.get("qlinear_layers"),
    }


def main():
    Attention.forward, _custom_ops.topk_softmax = attend, topk_softmax
    register()
    config = sys.modules["qlinear.plugins.vllm.config"].QlinearConfig
    config.get_supported_act_dtypes = lambda _: [torch.bfloat16, torch.float32]  # which shows the smallest fault
    results = {}
    for name, (folder, options) in ORDER["jobs"].items():
        try:
            results[name] = run(folder, options)
        except Exception as error:
            results[name] = {"error": str(error), "traceback": traceback.format_exc()}
        results[name]["log"] = "\n".join(log.said)
        log.said.clear()
    torch.save(results, f"{JOBS}.{RANK}.pt")


if __name__ == "__main__":
    main()
