"""What the authors' TensorFlow model computes, in float64, from its variables as they are stored.

It shares nothing with txl: one stream, one query at a time, with no renaming, transposing or reordering.
"""

import numpy as np


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


class TensorFlowModel:
    def __init__(self, variables, *, n_token, cutoffs=(), mem_len, same_length=False, clamp_len=-1):
        self.variables = {name.removeprefix("transformer/"): value.astype("f8") for name, value in variables.items()}
        self.edges = [0, *cutoffs, n_token]
        self.mem_len, self.same_length, self.clamp_len = mem_len, same_length, clamp_len
        self.n_layer = sum(name.endswith("qkv/kernel") for name in variables)
        self.d_model = len(self.variables["layer_0/rel_attn/qkv/kernel"])

    def read(self, tokens, tgt_len):
        """Log-probabilities after each token, from a memory of zeros."""
        memory, parts = [np.zeros((self.mem_len, self.d_model))] * self.n_layer, []
        for start in range(0, len(tokens), tgt_len):
            log_probs, memory = self.segment(tokens[start : start + tgt_len], memory)
            parts.append(log_probs)
        return np.concatenate(parts)

    def segment(self, tokens, memory):
        tables = [self.table(cluster) for cluster in range(len(self.edges) - 1)]
        x = np.concatenate([table @ projection for table, projection in tables])[tokens] * self.d_model**0.5
        new_memory = []
        for layer in range(self.n_layer):
            context = np.concatenate((memory[layer], x))
            new_memory.append(context[-self.mem_len :])
            attended = np.stack([self.attend(layer, context, row) for row in range(self.mem_len, len(context))])
            x = self.norm(f"layer_{layer}/rel_attn", x + attended)
            inner = np.maximum(self.dense(f"layer_{layer}/ff/layer_1", x), 0)
            x = self.norm(f"layer_{layer}/ff", x + self.dense(f"layer_{layer}/ff/layer_2", inner))
        return self.softmax(x, tables), new_memory

    def table(self, cluster):
        scope, rows = f"adaptive_embed/cutoff_{cluster}", slice(None)
        if "adaptive_embed/lookup_table" in self.variables:
            scope, rows = "adaptive_embed", slice(*self.edges[cluster : cluster + 2])
        projection = self.variables.get(f"{scope}/proj_W", np.eye(self.d_model))
        return self.variables[f"{scope}/lookup_table"][rows], projection

    def attend(self, layer, context, row):
        scope = f"layer_{layer}/rel_attn"
        u, v = (self.variables[name] for name in ("r_w_bias", "r_r_bias"))
        u, v = (u[layer], v[layer]) if u.ndim == 3 else (u, v)
        seen = np.arange(row - self.mem_len if self.same_length else 0, row + 1)
        q, k, values = self.dense(f"{scope}/qkv", context[seen]).reshape(len(seen), 3, *u.shape).transpose(1, 0, 2, 3)
        distances = np.minimum(row - seen, self.clamp_len) if self.clamp_len > 0 else row - seen
        angles = distances[:, None] / 10000 ** (np.arange(0, self.d_model, 2) / self.d_model)
        r = self.dense(f"{scope}/r", np.hstack((np.sin(angles), np.cos(angles)))).reshape(k.shape)
        scores = ((q[-1] + u) * k + (q[-1] + v) * r).sum(-1).T / u.shape[1] ** 0.5
        return self.dense(f"{scope}/o", np.einsum("hk,khe->he", np.exp(log_softmax(scores)), values).ravel())

    def dense(self, scope, x):
        return x @ self.variables[f"{scope}/kernel"] + self.variables.get(f"{scope}/bias", 0)

    def norm(self, scope, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-12)
        return x * self.variables[f"{scope}/LayerNorm/gamma"] + self.variables[f"{scope}/LayerNorm/beta"]

    def softmax(self, x, tables):
        if len(tables) == 1:
            return log_softmax(x @ tables[0][1].T @ tables[0][0].T + self.variables["adaptive_softmax/bias"])
        logits = []
        for cluster, (table, projection) in enumerate(tables):
            scope = f"adaptive_softmax/cutoff_{cluster}"
            bias = self.variables[f"{scope}/b"]
            if cluster == 0:
                table = np.vstack((table, self.variables[f"{scope}/cluster_W"]))
                bias = np.hstack((bias, self.variables[f"{scope}/cluster_b"]))
            logits.append(log_softmax(x @ self.variables.get(f"{scope}/proj", projection).T @ table.T + bias))
        head, words = logits[0], self.edges[1]
        return np.hstack([head[:, :words], *(head[:, [words + n]] + tail for n, tail in enumerate(logits[1:]))])
