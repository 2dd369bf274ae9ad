"""The method in float64 loops, straight from its formulas. It shares no code with the product."""

import itertools
import math

import numpy as np


def groups(vector, sizes):
    ends = list(itertools.accumulate(sizes))
    return [np.float64(vector[end - size : end]) for end, size in zip(ends, sizes, strict=True)]


def scores(a, b, sizes):
    return [
        u @ v / math.sqrt((u @ u) * (v @ v))
        for u, v in zip(groups(a, sizes), groups(b, sizes), strict=True)
    ]


def running(learner_scores):
    total = 0.0
    for m, score in enumerate(learner_scores, start=1):
        total = (1 - 2 / (m + 1)) * total + 2 / (m + 1) * score
    return total


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def z(s, y):
    return (2 * y - 1) * 2 * (s - 0.5) * (1 if y else 25)


TERMS = {
    "binomial": lambda s, y: math.log1p(math.exp(-z(s, y))),
    "contrastive": lambda s, y: (s - 1) ** 2 if y else max(0, s - 0.5),
}
SLOPES = {
    "binomial": lambda s, y: sigmoid(-z(s, y)) * (2 if y else 50),
    "contrastive": lambda s, y: 2 * abs(s - 1) if y else float(s > 0.5),
}


def pair_weights(table, same, m, loss, rule):
    """Learner m's weight for each pair of `table`, which holds every learner's score."""
    if m == 0 or rule == "none" or (loss, rule) == ("triplet", "gradient"):
        return dict.fromkeys(table, 1.0)
    so_far = {pair: running(s[:m]) for pair, s in table.items()}
    kinds = {y: [so_far[pair] for pair in table if same[pair] == y] for y in (0, 1)}

    def weight(pair):
        y, score = same[pair], so_far[pair]
        if rule == "gradient":
            return SLOPES[loss](score, y)
        if rule == "margin":
            return sigmoid(-z(score, y))
        if rule == "released":
            return sigmoid(-0.5 - 0.06 * sum(z(s, y) for s in table[pair][:m])) * (2 - y)
        return 2 * sigmoid((1 - 2 * y) * (score - np.mean(kinds[y])) / np.std(kinds[y]))

    return {pair: weight(pair) for pair in table}


def metric_loss(x, labels, sizes, loss, rule, proxies=None):
    if proxies is None:
        indices = list(itertools.permutations(range(len(x)), 2))
        same = {(i, j): int(labels[i] == labels[j]) for i, j in indices}
        table = {(i, j): scores(x[i], x[j], sizes) for i, j in indices}
    else:  # The proxy is the anchor.
        indices = list(itertools.product(range(len(proxies)), range(len(x))))
        same = {(c, i): int(labels[i] == c) for c, i in indices}
        table = {(c, i): scores(proxies[c], x[i], sizes) for c, i in indices}
    anchors = sorted({anchor for anchor, _ in table})
    pos = {a: [p for p in table if p[0] == a and same[p]] for a in anchors}
    neg = {a: [p for p in table if p[0] == a and not same[p]] for a in anchors}

    def learner_loss(m):
        s = {pair: table[pair][m] for pair in table}
        w = pair_weights(table, same, m, loss, rule)

        def exp_sum(pairs, scale, shift):
            return sum(w[p] * math.exp(scale * (s[p] - shift)) for p in pairs)

        def triplet_term(p, n):
            wrong = running(table[n][:m]) - running(table[p][:m]) + 0.01 > 0
            counts = wrong or rule != "gradient"
            return counts * w[p] * w[n] * max(0, s[n] - s[p] + 0.01)

        if loss in TERMS:
            return sum(
                np.mean([w[p] * TERMS[loss](s[p], y) for p in table if same[p] == y])
                for y in (0, 1)
            )
        if loss == "triplet":
            return np.mean([triplet_term(p, n) for a in anchors for p in pos[a] for n in neg[a]])
        if loss == "multi_similarity":
            pull = [math.log1p(exp_sum(pos[a], -2, 0.5)) / 2 for a in anchors]
            push = [math.log1p(exp_sum(neg[a], 50, 0.5)) / 50 for a in anchors]
        elif loss == "proxy_anchor":
            pull = [math.log1p(exp_sum(pos[a], -32, 0.1)) for a in anchors if pos[a]]
            push = [math.log1p(exp_sum(neg[a], 32, -0.1)) for a in anchors]
        else:
            used = [a for a in anchors if pos[a]]
            pull = [
                -np.average([10 * s[p] for p in pos[a]], weights=[w[p] for p in pos[a]])
                for a in used
            ]
            push = [math.log(exp_sum(pos[a] + neg[a], 10, 0)) for a in used]
        return np.mean(pull) + np.mean(push)

    return np.mean([learner_loss(m) for m in range(len(sizes))])


def activation_suppression(x, sizes):
    total = 0.0
    for row in x:
        for f_i, f_j in itertools.combinations(groups(row, sizes), 2):
            total += sum((a * b) ** 2 for a in f_i for b in f_j)
    return total / len(x)


def adversarial_similarity(x, regressors, sizes):
    total = 0.0
    for row in x:
        learner_pairs = itertools.combinations(groups(row, sizes), 2)
        for (f_i, f_j), g in zip(learner_pairs, regressors, strict=True):
            mapped = np.maximum(f_j @ g["w1"] + g["b1"], 0) @ g["w2"] + g["b2"]
            total += sum((a * b) ** 2 for a, b in zip(f_i, mapped, strict=True)) / len(f_j)
    return total / len(x)


def penalty(matrix):
    return sum((column @ column - 1) ** 2 for column in np.float64(matrix).T)


def regressor_penalty(regressors):
    return sum(
        penalty(g["w1"]) + penalty(g["w2"]) + sum(max(0, g[b] @ g[b] - 1) for b in ("b1", "b2"))
        for g in regressors
    )
