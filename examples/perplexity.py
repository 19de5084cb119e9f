"""Score or continue a text file with a GPT-2 model, with NumPy and xentops alone.

Needs the `examples` extra. For the perplexity, every token but the first is predicted exactly once.
"""

import argparse
import json
import math
import resource
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tqdm import tqdm

import xentops as xo

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# What the forward pass assumes of config.json.
ARCHITECTURE = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}
IGNORED = -100


class GPT2:
    def __init__(self, folder):
        config_file, weights_file, tokenizer_file = (folder / name for name in FILES)
        self.config = json.loads(config_file.read_bytes())
        for key, value in ARCHITECTURE.items():
            if self.config.get(key, value) != value:
                raise ValueError(f"{config_file} has {key}={self.config[key]!r}, not {value!r}")
        if missing := [name for name in FILES if not (folder / name).is_file()]:
            raise ValueError(f"{folder} has no {' and no '.join(missing)}")
        weights = load_file(weights_file)
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.head = self.weights.get("lm_head.weight", self.weights["wte.weight"])
        settings = json.loads(tokenizer_file.read_bytes()) | {"truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From version 1 of the library, only a compiled tokenizer encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def dense(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        x = x - x.mean(-1, keepdims=True)
        x /= np.sqrt((x * x).mean(-1, keepdims=True) + self.config["layer_norm_epsilon"])
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attention(self, name, x, cache):
        projected = self.dense(f"{name}.c_attn", x).reshape(len(x), 3, self.config["n_head"], -1)
        q, k, v = projected.transpose(1, 2, 0, 3)  # each (heads, tokens, width)
        if cache is not None:
            if name in cache:
                k, v = (np.concatenate(both, 1) for both in zip(cache[name], (k, v), strict=True))
            cache[name] = k, v
        scores = q @ k.swapaxes(1, 2)
        seen = np.tri(len(x), k.shape[1], k.shape[1] - len(x), bool)
        xo.softmax(scores, scale=q.shape[-1] ** -0.5, where=seen, out=scores)
        return self.dense(f"{name}.c_proj", (scores @ v).swapaxes(0, 1).reshape(x.shape))

    def mlp(self, name, x):
        x = self.dense(f"{name}.c_fc", x)
        x *= 0.5 + 0.5 * np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))
        return self.dense(f"{name}.c_proj", x)

    def states(self, tokens, start=0, cache=None):
        """Run the layers. `cache` keeps the keys and values of the `start` tokens before these."""
        x = self.weights["wte.weight"][tokens].astype(np.float32)
        x += self.weights["wpe.weight"][start : start + len(tokens)]
        for i in range(self.config["n_layer"]):
            x += self.attention(f"h.{i}.attn", self.norm(f"h.{i}.ln_1", x), cache)
            x += self.mlp(f"h.{i}.mlp", self.norm(f"h.{i}.ln_2", x))
        return self.norm("ln_f", x)

    def loss(self, tokens, targets):
        """Return the summed negative log-likelihood of the targets that are not ignored."""
        x = self.states(tokens)
        return xo.linear_cross_entropy(x, self.head, targets, reduction="sum", ignore_index=IGNORED)


def mean_loss(model, tokens, stride):
    """Slide the model's window over the tokens. Those that were scored before are only context."""
    context, count = model.config["n_positions"], len(tokens) - 1
    total, start, done = 0.0, 0, 0
    with tqdm(total=count, unit="token") as progress:
        while done < count:
            stop = min(start + context, count)
            targets = tokens[start + 1 : stop + 1].copy()
            targets[: done - start] = IGNORED
            total += float(model.loss(tokens[start:stop], targets))
            progress.update(stop - done)
            start, done = start + stride, stop
    return total / count


def generate(model, prompt, count, **sampling):
    """Draw up to `count` tokens. When the window is full, it starts again from its later half."""
    context, tokens = model.config["n_positions"], list(prompt)
    fresh, start, cache = tokens[-context:], 0, {}
    for _ in range(count):
        if start == context:
            fresh, start, cache = tokens[-context // 2 :], 0, {}
        logits = model.head @ model.states(fresh, start, cache)[-1]
        token = int(xo.categorical(logits, **sampling))
        if token == model.config.get("eos_token_id"):
            break
        tokens.append(token)
        fresh, start = [token], start + len(fresh)
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help=f"a folder with {', '.join(FILES)}, or a Hugging Face name (default: %(default)s)",
    )
    parser.add_argument(
        "--stride", type=int, help="tokens between windows (default: the model's context length)"
    )
    drawing = parser.add_argument_group("to continue the text instead")
    drawing.add_argument("--generate", type=int, metavar="N", help="draw up to N tokens")
    drawing.add_argument("--temperature", type=float, default=1.0)
    drawing.add_argument("--top-k", type=int, help="keep this many tokens")
    drawing.add_argument("--top-p", type=float, help="then keep this share of their mass")
    drawing.add_argument("--seed", type=int)
    args = parser.parse_args()
    if not args.temperature > 0:
        parser.error("--temperature must be above 0; for the likeliest token, pass --top-k 1")
    if args.generate is not None and args.generate < 1:
        parser.error(f"--generate must be at least 1, got {args.generate}")
    sampling = {"scale": 1 / args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    try:
        xo.categorical([0.0], rng=args.seed, **sampling)  # checks them before any download
    except ValueError as error:
        parser.error(str(error))
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    try:
        local = Path(args.model).is_dir()
        folder = args.model if local else snapshot_download(args.model, allow_patterns=FILES)
        model = GPT2(Path(folder))
    except Exception as error:  # the hub and the file readers share no error type
        parser.error(f"cannot load {args.model} from a folder or Hugging Face: {error}")
    context = model.config["n_positions"]
    stride = context if args.stride is None else args.stride
    if not 1 <= stride <= context:
        parser.error(f"--stride must be from 1 to {context}, got {stride}")
    tokens = np.array(model.tokenizer.encode(text).ids)
    if args.generate:
        if len(tokens) == 0:
            parser.error(f"{args.text} must hold a token to continue from")
        rng = np.random.default_rng(args.seed)
        tokens = generate(model, tokens.tolist(), args.generate, rng=rng, **sampling)
        print(model.tokenizer.decode(tokens))
        return
    if len(tokens) < 2:
        parser.error(f"{args.text} must hold at least 2 tokens, got {len(tokens)}")

    start = time.perf_counter()
    loss = mean_loss(model, tokens, stride)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(
        f"perplexity: {math.exp(loss):.4f} ({loss:.6f} nats for each of {len(tokens) - 1} tokens)"
    )
    print(f"time: {seconds:.2f} s ({(len(tokens) - 1) / seconds:.0f} tokens/s)")
    print(f"peak memory: {peak / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
