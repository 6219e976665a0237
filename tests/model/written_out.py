"""The slow, obvious decoder that the real one must equal."""

import numpy as np
from scipy import special


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def slow_logits(model, weights, tokens, *, layers=None, activation=gelu, scaled=True):
    """The architecture written out again in float64, a head at a time, with RoPE as complex multiplication.

    By default it is Gemma's. `layers` holds each layer's window and RoPE base, and `scaled` is for the embedding.
    """
    w = {name: weight.astype(float) for name, weight in weights.items()}
    length, half = len(tokens), model.head_size // 2

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * (1 + scale)

    def rope(x, base):
        turns = np.exp(1j * np.outer(np.arange(length), base ** (-2 * np.arange(half) / model.head_size)))
        turned = (x[:, :half] + 1j * x[:, half:]) * turns
        return np.hstack([turned.real, turned.imag])

    x = w["embedding.table"][tokens] * (np.sqrt(model.width) if scaled else 1)
    for index, (window, base) in enumerate(layers or [(None, 10_000.0)] * model.layers):
        seen = np.tri(length) - np.tri(length, k=-(window or length))
        layer = {name.split(".")[-2]: weight[index] for name, weight in w.items() if name.startswith("blocks.")}
        normed, heads = norm(x, layer["attention_norm"]), []
        keys, values = (np.hsplit(normed @ layer[name], model.kv_heads) for name in ("key", "value"))
        for head, query in enumerate(np.hsplit(normed @ layer["query"], model.heads)):
            shared = head // (model.heads // model.kv_heads)
            scores = rope(query, base) @ rope(keys[shared], base).T / np.sqrt(model.head_size)
            heads.append(special.softmax(np.where(seen, scores, -np.inf), axis=1) @ values[shared])
        x = x + np.hstack(heads) @ layer["output"]
        normed = norm(x, layer["mlp_norm"])
        x = x + (activation(normed @ layer["gate"]) * (normed @ layer["up"])) @ layer["down"]
    return norm(x, w["final_norm.scale"]) @ w["embedding.table"].T
