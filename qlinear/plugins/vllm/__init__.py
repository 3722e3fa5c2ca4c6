"""`vllm serve MODEL --quantization qlinear`. docs/architecture.md says how a checkpoint reaches vLLM's layers."""

NAME = "qlinear"


def register() -> None:
    """The entry point, which every vLLM process calls, with or without the flag."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qlinear.plugins.vllm.config import QlinearConfig

    register_quantization_config(NAME)(QlinearConfig)
