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
    return 1 / (1 + math.e**-x)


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
    ones = dict.fromkeys(table, 1.0)
    if m == 0 or rule == "none" or (loss, rule) == ("triplet", "gradient"):
        return ones
    so_far = {pair: running(s[:m]) for pair, s in table.items()}
    kinds = {y: [so_far[pair] for pair in table if same[pair] == y] for y in (0, 1)}
    spreads = {y: (np.mean(kind), np.std(kind)) for y, kind in kinds.items()}

    def weight(pair):
        y, score = same[pair], so_far[pair]
        if rule == "gradient" and loss in SLOPES:
            return SLOPES[loss](score, y)
        if rule == "gradient":  # A complex step is exact even for the tiniest slopes.
            moved = learner_loss(loss, so_far | {pair: score + 1e-20j}, ones, same)
            return abs(moved.imag) * 1e20 * len(kinds[y])
        if rule == "margin":
            return sigmoid(-z(score, y))
        if rule == "released":
            return sigmoid(-0.5 - 0.06 * sum(z(s, y) for s in table[pair][:m])) * (2 - y)
        centre, deviation = spreads[y]
        return 2 * sigmoid((1 - 2 * y) * (score - centre) / deviation)

    return {pair: weight(pair) for pair in table}


def mean(values):
    return sum(values) / len(values)


def learner_loss(loss, s, w, same, counts=lambda p, n: True):
    """`s`, `w` and `same` are keyed by (anchor, other). `counts` says which triplets do."""
    anchors = sorted({anchor for anchor, _ in s})
    pos, neg = ({a: [] for a in anchors} for _ in range(2))
    for pair in s:
        (pos if same[pair] else neg)[pair[0]].append(pair)
    used = [a for a in anchors if pos[a]]

    def exp_sum(pairs, scale, shift):
        return sum(w[p] * math.e ** (scale * (s[p] - shift)) for p in pairs)

    def triplet_term(p, n):
        return counts(p, n) * w[p] * w[n] * max(0, s[n] - s[p] + 0.01)

    def precision(a, p):
        rank = 1 + sum(sigmoid((s[q] - s[p]) / 0.01) for q in pos[a] if q != p)
        return rank / (rank + sum(w[n] * sigmoid((s[n] - s[p]) / 0.01) for n in neg[a]))

    def cross_entropy(a, p):
        angle = np.arccos(s[p]) + 0.5
        target = np.cos(angle) if angle.real <= math.pi else s[p] - 0.5 * math.sin(0.5)
        return np.log(1 + exp_sum(neg[a], 64, target))

    if loss in TERMS:
        return sum(mean([w[p] * TERMS[loss](s[p], y) for p in s if same[p] == y]) for y in (0, 1))
    if loss == "triplet":
        return mean([triplet_term(p, n) for a in anchors for p in pos[a] for n in neg[a]])
    if loss == "smooth_ap":
        return mean([mean([w[p] * (1 - precision(a, p)) for p in pos[a]]) for a in used])
    if loss == "arcface":
        return mean([w[p] * cross_entropy(a, p) for a in anchors for p in pos[a]])
    if loss == "multi_similarity":
        pull = [np.log(1 + exp_sum(pos[a], -2, 0.5)) / 2 for a in anchors]
        push = [np.log(1 + exp_sum(neg[a], 50, 0.5)) / 50 for a in anchors]
    elif loss == "proxy_anchor":
        pull = [np.log(1 + exp_sum(pos[a], -32, 0.1)) for a in used]
        push = [np.log(1 + exp_sum(neg[a], 32, -0.1)) for a in anchors]
    else:
        pull = [-10 * sum(w[p] * s[p] for p in pos[a]) / sum(w[p] for p in pos[a]) for a in used]
        push = [np.log(exp_sum(pos[a] + neg[a], 10, 0)) for a in used]
    return mean(pull) + mean(push)


def metric_loss(x, labels, sizes, loss, rule, proxies=None, references=()):
    """`references` are (vector, label) of images that are not in the batch."""
    table, same = {}, {}
    for i, (vector, label) in enumerate(zip(x, labels, strict=True)):
        if proxies is None:
            for j, (other, its_label) in enumerate([*zip(x, labels, strict=True), *references]):
                if i != j:
                    table[i, j], same[i, j] = scores(vector, other, sizes), int(label == its_label)
            continue
        for c, centres in enumerate(proxies):
            pair = (c, i) if loss == "proxy_anchor" else (i, c)
            each = [scores(vector, centre, sizes) for centre in np.atleast_2d(centres)]
            table[pair], same[pair] = np.max(each, axis=0).tolist(), int(label == c)

    def boosted(m):
        def counts(p, n):
            return rule != "gradient" or running(table[n][:m]) - running(table[p][:m]) + 0.01 > 0

        s = {pair: table[pair][m] for pair in table}
        return learner_loss(loss, s, pair_weights(table, same, m, loss, rule), same, counts)

    return mean([boosted(m) for m in range(len(sizes))])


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
