import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special

import xentops as xo

for module in ("huggingface_hub", "tqdm"):
    pytest.importorskip(module)
safetensors = pytest.importorskip("safetensors.numpy")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = Path(__file__).parents[1] / "examples" / "perplexity.py"
WORDS, WIDTH, HEADS, CONTEXT = 50, 8, 2, 6
TOKENS = np.random.default_rng(0).integers(0, WORDS, 17)
CONFIG = {"model_type": "gpt2", "n_layer": 2, "n_head": HEADS, "n_positions": CONTEXT}
CONFIG |= {"layer_norm_epsilon": 1e-5, "n_embd": WIDTH, "vocab_size": WORDS}


@pytest.fixture
def weights(tmp_path):
    """Put a tiny random GPT-2 and a text in `tmp_path`."""
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}
    block = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    block |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{i}.{name}": size for i in range(2) for name, size in block.items()}
    for name, size in (layers | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = [n * WIDTH for n in size]
        shapes[f"{name}.bias"] = size[-1] * WIDTH
    rng = np.random.default_rng(1)
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    saved = {f"transformer.{name}": array for name, array in weights.items()}
    safetensors.save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(WORDS)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS)))
    return weights


@pytest.fixture
def output(tmp_path, weights, monkeypatch, capsys):
    def output(*options):
        arguments = [EXAMPLE, tmp_path / "text", "--model", tmp_path, *options]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr()

    return output


@pytest.fixture
def run(output):
    def run(*options):
        report, progress = output(*options)
        assert "16/16" in progress and re.search(r"time: .* s.*\npeak memory: \d+ MiB", report)
        return float(re.search(r"perplexity: (\S+)", report)[1])

    return run


def perplexity(next_logits, stride):
    """Score one token at a time, in the first window that reaches it."""
    losses = []
    for i in range(1, len(TOKENS)):
        start = next(s for s in range(0, i, stride) if i - s <= CONTEXT)
        losses.append(-scipy.special.log_softmax(next_logits(TOKENS[start:i]))[TOKENS[i]])
    return np.exp(np.mean(losses))


@pytest.fixture
def next_logits(weights):
    def layer(name, x):
        w, b = weights[f"{name}.weight"], weights[f"{name}.bias"]
        if w.ndim == 2:
            return x @ w + b
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * w + b

    def next_logits(tokens):
        x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][: len(tokens)]
        future = np.triu(np.full((len(x), len(x)), -np.inf), 1)
        for h in ("h.0", "h.1"):
            parts = np.hsplit(layer(f"{h}.attn.c_attn", layer(f"{h}.ln_1", x)), 3 * HEADS)
            heads = [
                scipy.special.softmax(q @ k.T / np.sqrt(WIDTH / HEADS) + future, 1) @ v
                for q, k, v in (parts[i::HEADS] for i in range(HEADS))
            ]
            x += layer(f"{h}.attn.c_proj", np.hstack(heads))
            u = layer(f"{h}.mlp.c_fc", layer(f"{h}.ln_2", x))
            gelu = u * scipy.special.expit(np.sqrt(8 / np.pi) * (u + 0.044715 * u**3))
            x += layer(f"{h}.mlp.c_proj", gelu)
        return weights["wte.weight"] @ layer("ln_f", x)[-1]

    return next_logits


@pytest.mark.parametrize("stride", [CONTEXT, 4, 1])
def test_matches_the_definition_of_gpt2(run, next_logits, stride):
    assert run("--stride", stride) == pytest.approx(perplexity(next_logits, stride), rel=1e-5)


@pytest.mark.parametrize("prompt", [1, 4, len(TOKENS)])
def test_generates_what_the_definition_draws(output, next_logits, tmp_path, prompt):
    tokens, first, rng = list(TOKENS[:prompt]), max(prompt - CONTEXT, 0), np.random.default_rng(5)
    (tmp_path / "text").write_text(" ".join(map(str, tokens)))
    for _ in range(12):
        if len(tokens) - first > CONTEXT:
            first = len(tokens) - CONTEXT // 2
        logits = next_logits(tokens[first:])
        tokens.append(xo.categorical(logits, scale=0.5, top_k=9, top_p=0.9, rng=rng))
    options = ["--generate=12", "--temperature=2", "--top-k=9", "--top-p=0.9", "--seed=5"]
    assert output(*options).out.split() == list(map(str, tokens))

    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": int(tokens[-1])}))
    assert output(*options).out.split() == list(
        map(str, tokens[: tokens.index(tokens[-1], prompt)])
    )


@pytest.mark.parametrize("option", ["--generate=0", "--temperature=0", "--top-p=2", "--top-k=0"])
def test_bad_sampling_options_get_a_message(output, capsys, option):
    with pytest.raises(SystemExit):
        output(option)
    assert "must be" in capsys.readouterr().err


def test_matches_transformers(run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    actual = run()
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).eval().requires_grad_(False)
    expected = perplexity(lambda t: model(torch.tensor(t)[None]).logits[0, -1].numpy(), CONTEXT)
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", b"", "at least 2 tokens"),
        ("text", b"\xff\xfe", "as UTF-8"),
        ("config.json", b'{"model_type": "bert"}', "model_type='bert'"),
        ("model.safetensors", b"cut short", "cannot load"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_bad_files_get_a_message(run, tmp_path, capsys, name, content, message):
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit):
        run()
    assert message in capsys.readouterr().err
