"""The slow, obvious decoder that the real one must equal."""

import numpy as np
from scipy import special


def slow_logits(model, weights, tokens):
    """The architecture written out again in float64, a head at a time, with RoPE as complex multiplication."""
    w = {name: weight.astype(float) for name, weight in weights.items()}
    length, half = len(tokens), model.head_size // 2
    turns = np.exp(1j * np.outer(np.arange(length), 10_000.0 ** (-2 * np.arange(half) / model.head_size)))

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * (1 + scale)

    def rope(x):
        turned = (x[:, :half] + 1j * x[:, half:]) * turns
        return np.hstack([turned.real, turned.imag])

    x = w["embedding.table"][tokens] * np.sqrt(model.width)
    for index in range(model.layers):
        layer = {name.split(".")[-2]: weight[index] for name, weight in w.items() if name.startswith("blocks.")}
        normed, heads = norm(x, layer["attention_norm"]), []
        keys, values = (np.hsplit(normed @ layer[name], model.kv_heads) for name in ("key", "value"))
        for head, query in enumerate(np.hsplit(normed @ layer["query"], model.heads)):
            shared = head // (model.heads // model.kv_heads)
            scores = rope(query) @ rope(keys[shared]).T / np.sqrt(model.head_size)
            heads.append(special.softmax(np.where(np.tri(length), scores, -np.inf), axis=1) @ values[shared])
        x = x + np.hstack(heads) @ layer["output"]
        normed = norm(x, layer["mlp_norm"])
        gate = normed @ layer["gate"]
        gelu = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        x = x + (gelu * (normed @ layer["up"])) @ layer["down"]
    return norm(x, w["final_norm.scale"]) @ w["embedding.table"].T
