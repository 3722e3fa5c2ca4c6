"""Load a model and let it write."""

import argparse
import sys
import time
from typing import Any

import torch

import qlinear
from qlinear.cli import arguments

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser, "MODEL")
    parser.add_argument("--prompt", required=True, help="- reads it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    parser.add_argument("--max-new-tokens", type=arguments.positive, default=128, help="default: %(default)s")
    parser.add_argument("--temperature", type=arguments.at_least_zero, default=0, help="default: 0, which is greedy")
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument("--eager", action="store_true", help="skip accelerate, and the seconds that it takes at first")
    parser.add_argument("--tokenizer", help="a folder or a hub name; default: the model's own")
    arguments.add_loading(parser)
    parser.add_argument("--dtype", choices=DTYPES, help="default: float32 on a CPU; on a GPU, the model's 16-bit type")
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    from transformers import TextStreamer

    if args.temperature == float("inf"):
        raise ValueError("the temperature must be finite")
    device, text = arguments.chosen_device(args), _prompt(args.prompt)
    model = qlinear.from_pretrained(
        args.checkpoint,
        **arguments.layer_choice(args),
        model_class=args.model_class,
        dtype=DTYPES.get(args.dtype, torch.float32 if device.type == "cpu" else "auto"),
        device_map=device,
        revision=args.revision,
        trust_remote_code=args.trust_remote_code,
    )
    if not model.can_generate():
        raise ValueError(f"{args.checkpoint} is a {type(model).__name__}, which cannot generate")
    if device.type != "cpu" and args.dtype is None and model.dtype == torch.float32:
        print("The kernels take 16-bit activations, so this float32 model runs in bfloat16.", file=sys.stderr)
        model.to(torch.bfloat16)

    tokenizer = _tokenizer(args, model)
    prompt = encode_prompt(tokenizer, text, args.raw).to(device)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    if device.type == "cuda" and not args.eager:  # the first call keeps the recording out of the figure below
        qlinear.accelerate(model).generate(**prompt, do_sample=False, min_new_tokens=2, max_new_tokens=2)
    started = time.perf_counter()
    output = model.generate(**prompt, **sampling, max_new_tokens=args.max_new_tokens, streamer=streamer)
    count = output.shape[1] - (1 if model.config.is_encoder_decoder else prompt["input_ids"].shape[1])
    print(f"{count} tokens, {count / (time.perf_counter() - started):.1f} per second", file=sys.stderr)


def _prompt(argument: str) -> str:
    try:
        text = sys.stdin.read() if argument == "-" else argument
        text.encode()  # Python hands over bytes that it cannot decode as halves of characters
    except UnicodeError:
        raise ValueError("the prompt is not UTF-8. Convert it, for example with `iconv -f latin1 -t utf-8`") from None
    return text.removeprefix("\ufeff")


def encode_prompt(tokenizer: Any, text: str, raw: bool = False) -> Any:
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    prompt = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    if prompt["input_ids"].numel() == 0:
        raise ValueError("the prompt has no tokens")
    return prompt


def _tokenizer(args: argparse.Namespace, model: Any) -> Any:
    from qlinear.hf.tokenizer import load_tokenizer

    if args.tokenizer:
        return load_tokenizer(args.tokenizer, trust_remote_code=args.trust_remote_code)
    try:
        return load_tokenizer(args.checkpoint, model.config, args.trust_remote_code, revision=args.revision)
    except ValueError as error:
        raise ValueError(f"{error}. Name one with --tokenizer") from error
