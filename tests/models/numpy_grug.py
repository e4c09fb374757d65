"""GrugMoE in float64 NumPy, one token and one head at a time, sharing no code with the model."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def rms(x, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def gated_norm(x, w, site):
    n = w[f"{site}.gain"] * rms(x, 1e-5)
    return n * sigmoid(silu(n @ w[f"{site}.down"]) @ w[f"{site}.up"])


def swiglu(u, gate, up, down):
    return (silu(u @ gate) * (u @ up)) @ down


def latent(u, w, site):
    return w[f"{site}.gain"] * rms(u @ w[f"{site}.down"], 1e-5) if f"{site}.gain" in w else u


def bucket(ngram, buckets):
    state = len(ngram)
    for token in reversed(ngram):
        state = (state ^ int(token)) * 0x9E3779B1 % 2**32
        state = (state ^ state >> 16) * 0x85EBCA6B % 2**32
        state ^= state >> 13
    return state % buckets


def embed(w, row, segments):
    x = w["embedding"][row]
    for order, table in enumerate(w.get("ngrams", ()), start=2):
        for t in range(order - 1, len(row)):
            if len(set(segments[t + 1 - order : t + 1])) == 1:
                x[t] += table[bucket(row[t + 1 - order : t + 1], len(table))]
    return x


def attend(config, w, u, segments, long):
    length, size = len(u), config.head_dim
    q = (latent(u, w, "attention.query_latent") @ w["attention.query"]).reshape(length, -1, size)
    shared = latent(u, w, "attention.kv_latent")
    k, v = ((shared @ w[f"attention.{name}"]).reshape(length, config.kv_heads, -1) for name in ("key", "value"))
    if config.kv_latent:
        k = np.stack([np.hstack([u @ w["attention.rotated_key"], k[:, m]]) for m in range(config.kv_heads)], axis=1)
    if long and config.pko:
        for t in reversed(range(length)):
            k[t, :, size // 2 :] = k[t - 1, :, size // 2 :] if t and segments[t] == segments[t - 1] else 0
    q, k = rms(q, 1e-6), rms(k, 1e-6)
    if config.long_rope or not long:
        n = size // 4
        turn = np.exp(1j * np.arange(length)[:, None, None] * 10000.0 ** (-np.arange(n) / n))
        for x in (q, k):
            turned = (x[..., :n] + 1j * x[..., n : 2 * n]) * turn
            x[..., :n], x[..., n : 2 * n] = turned.real, turned.imag
    out = np.zeros_like(q)
    for t, h in np.ndindex(length, config.heads):
        m = h * config.kv_heads // config.heads
        seen = [s for s in range(t + 1) if segments[s] == segments[t] and (long or s > t - config.window)]
        p = np.exp(1.3 * k[seen, m] @ q[t, h] / np.sqrt(size))
        y, own = p / p.sum() @ v[seen, m], v[t, m]
        out[t, h] = (y - own * (y @ own) / (own @ own + 1e-6)) * 2 * sigmoid(u[t] @ w["attention.head_gate"])[h]
    return out.reshape(length, -1) @ w["attention.output"]


def mix(config, w, u):
    scores = u @ w["experts.router"]
    out = swiglu(u, w["shared.gate"], w["shared.up"], w["shared.down"]) if config.shared_width else np.zeros_like(u)
    for t, s in enumerate(scores):
        picked = np.argsort(-(s + w["experts.router_bias"]))[: config.active_experts]
        for e in picked:
            weight = 2.5 * sigmoid(s[e]) / (sigmoid(s[picked]).sum() + 1e-9)
            y = swiglu(latent(u[t], w, "experts.latent"), *(w[f"experts.{name}"][e] for name in ("gate", "up", "down")))
            out[t] += weight * (y @ w["experts.latent_up"] if config.latent_width else y)
    return out, scores


def forward(config, weights, tokens, segment_ids):
    """Logits [batch, position, vocabulary] and router scores [layer, tokens, experts]."""
    w = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    logits, scores = [], []
    for row, segments in zip(tokens, segment_ids, strict=True):
        x = gated_norm(embed(w, row, segments), w, "embedding_norm")
        scores.append([])
        for i in range(config.layers):
            dense = config.dense_width and i % 2 == 0
            stack, index = "dense_layers." if dense else "layers.", i // 2 if config.dense_width else i
            layer = {name.removeprefix(stack): w[name][index] for name in w if name.startswith(stack)}
            long = i % 4 == 3 or i == config.layers - 1
            x = x + attend(config, layer, gated_norm(x, layer, "attention_norm"), segments, long)
            u = gated_norm(x, layer, "mlp_norm")
            if dense:
                x = x + swiglu(u, layer["shared.gate"], layer["shared.up"], layer["shared.down"])
                continue
            mixed, layer_scores = mix(config, layer, u)
            x = x + mixed
            scores[-1].append(layer_scores)
        logits.append(gated_norm(x, w, "final_norm") @ w["head"])
    return np.stack(logits), np.concatenate(scores, axis=1)


def next_bias(scores, bias, active, group):
    """Quantile balancing for one layer's scores [tokens, experts]."""
    alpha = np.sort(scores + bias, axis=1)[:, -(active + 1)]
    rank = max(1, group * active // len(bias))
    beta = np.mean(
        [np.sort(part, axis=0)[-rank] for part in np.split(scores - alpha[:, None], len(scores) // group)], 0
    )
    return beta.mean() - beta
