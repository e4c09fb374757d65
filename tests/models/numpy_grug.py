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


def attend(config, w, u, segments, long):
    length, size = len(u), config.head_dim
    q, k, v = ((u @ w[f"attention.{name}"]).reshape(length, -1, size) for name in ("query", "key", "value"))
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
            out[t] += weight * swiglu(u[t], w["experts.gate"][e], w["experts.up"][e], w["experts.down"][e])
    return out, scores


def forward(config, weights, tokens, segment_ids):
    """Logits [batch, position, vocabulary] and router scores [layer, tokens, experts]."""
    w = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    logits, scores = [], []
    for row, segments in zip(tokens, segment_ids, strict=True):
        x = gated_norm(w["embedding"][row], w, "embedding_norm")
        scores.append([])
        for i in range(config.layers):
            layer = {name.removeprefix("layers."): w[name][i] for name in w if name.startswith("layers.")}
            long = i % 4 == 3 or i == config.layers - 1
            x = x + attend(config, layer, gated_norm(x, layer, "attention_norm"), segments, long)
            mixed, layer_scores = mix(config, layer, gated_norm(x, layer, "mlp_norm"))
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
