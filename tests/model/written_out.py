"""The slow, obvious decoder that the real one must equal."""

import numpy as np
from scipy import special


def gelu(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def slow_logits(model, weights, tokens, *, layers=None, activation=gelu, scaled=True):
    """The architecture written out again in float64, a head at a time, with RoPE as complex multiplication.

    By default it is Gemma's. `layers` holds each layer's window and RoPE base, and `scaled` is for the embedding. A
    bias or a further norm is used if there are weights for it.
    """
    w = {name: weight.astype(float) for name, weight in weights.items()}
    length, half = len(tokens), model.head_size // 2

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * (1 + scale)

    def further_norm(x, name):
        return norm(x, layer[name]) if name in layer else x

    def project(x, name):
        return x @ layer[name] + layer.get(f"{name}.bias", 0)

    def capped(x, cap):
        return cap * np.tanh(x / cap) if cap else x

    def rope(x, base):
        turns = np.exp(1j * np.outer(np.arange(length), base ** (-2 * np.arange(half) / model.head_size)))
        turned = (x[:, :half] + 1j * x[:, half:]) * turns
        return np.hstack([turned.real, turned.imag])

    x = w["embedding.table"][tokens] * (np.sqrt(model.width) if scaled else 1)
    for index, (window, base) in enumerate(layers or [(None, 10_000.0)] * model.layers):
        seen = np.tri(length) - np.tri(length, k=-(window or length))
        layer = {_short(name): weight[index] for name, weight in w.items() if name.startswith("blocks.")}
        normed, heads = norm(x, layer["attention_norm"]), []
        keys, values = (np.hsplit(project(normed, name), model.kv_heads) for name in ("key", "value"))
        for head, query in enumerate(np.hsplit(project(normed, "query"), model.heads)):
            shared = head // (model.heads // model.kv_heads)
            query, key = further_norm(query, "query_norm"), further_norm(keys[shared], "key_norm")
            scores = rope(query, base) @ rope(key, base).T / np.sqrt(model.query_scalar or model.head_size)
            scores = capped(scores, model.attention_cap)
            heads.append(special.softmax(np.where(seen, scores, -np.inf), axis=1) @ values[shared])
        x = x + further_norm(project(np.hstack(heads), "output"), "post_attention_norm")
        normed = norm(x, layer["mlp_norm"])
        mixed = (activation(normed @ layer["gate"]) * (normed @ layer["up"])) @ layer["down"]
        x = x + further_norm(mixed, "post_mlp_norm")
    return capped(norm(x, w["final_norm.scale"]) @ w["embedding.table"].T, model.logit_cap)


def _short(name):
    *_, part, kind = name.split(".")
    return f"{part}.bias" if kind == "bias" else part
