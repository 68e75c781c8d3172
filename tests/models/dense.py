"""The papers' equations on dense matrices, one graph at a time, reading a module's parameters."""

from math import ceil, inf, log

import torch
from torch.nn import functional as F

import gsl_kernels as gk


def adjacency(edge_index, edge_weight, n):
    empty = torch.zeros(n, n, dtype=torch.float64)
    return empty.index_put((edge_index[1], edge_index[0]), edge_weight.double(), accumulate=True)


def adjacency_of(graph):
    return adjacency(graph.edge_index, graph.edge_weight, graph.num_nodes)


def scores(score, h):
    q, k = h[:, None], h[None]
    if isinstance(score, gk.scores.Additive):  # Eq. 2
        pairs = torch.cat(torch.broadcast_tensors(q, k), -1)
        z = pairs @ torch.cat((score.query_weight, score.key_weight))
        return F.leaky_relu(z, 0.2)
    if isinstance(score, gk.scores.GATv2):
        return F.leaky_relu(q + k, 0.2) @ score.weight
    if isinstance(score, gk.scores.WeightedL1):
        return (q - k).abs() @ score.weight
    if isinstance(score, gk.scores.WeightedCosine):
        return F.cosine_similarity(q * score.weight[0], k * score.weight[0], -1)
    if score == "cosine":
        return F.cosine_similarity(q, k, -1)
    return h @ h.T if score == "dot" else -(q - k).square().sum(-1)


def best(alpha, k):
    order = alpha.argsort(dim=1, descending=True, stable=True)[:, :k]
    return torch.zeros_like(alpha, dtype=torch.bool).scatter(1, order, True)


def sparsemax(alpha):
    z = alpha.sort(1, descending=True).values
    levels = (z.cumsum(1) - 1) / torch.arange(1, len(z) + 1)
    return (alpha - levels.gather(1, (z > levels).sum(1, keepdim=True) - 1)).relu()


def normalize(alpha, sparsifier, k, ranks=None, ties="first"):
    ranks = alpha if ranks is None else ranks
    kept = best(ranks, k)
    if ties == "all":  # up to rounding, which differs between the equal entries of a product
        kept = ranks >= ranks.masked_fill(~kept, inf).amin(1, keepdim=True) - 1e-12
    if sparsifier == "topk":  # Eq. 5 and 6
        return alpha.masked_fill(~kept, -inf).softmax(1)
    if sparsifier == "sparsemax":
        return sparsemax(alpha)
    return alpha.softmax(1) * (kept if sparsifier == "knn" else 1)


def regularizer(terms, s, x, rows):
    if terms.divergence == "squared":  # Eq. 12
        phi = (x[:, None] - x[None]).square().sum(-1)
    else:
        p = x.softmax(1)
        phi = (p[:, None] * (p[:, None] / p[None]).log()).sum(-1)
    degree = ((s + s.T) / 2).sum(1)[rows]
    total = (  # Eq. 13 and 14
        terms.smoothness * (phi * s).sum()
        - terms.barrier * degree.log().sum()
        + terms.frobenius / 2 * s.square().sum()
    )
    return total / len(rows) if terms.reduction == "mean" else total


def learner(module, x, a, given, features=None):
    """The fused graph and the regulariser. `given` is the data's own adjacency."""
    h = x if features is None else features
    h = h if module.projection is None else h @ module.projection
    rows = torch.arange(len(x))
    if module.sample is not None:  # Eq. 3
        count = module.sample if isinstance(module.sample, int) else ceil(module.sample * len(x))
        rows = (given != 0).sum(1).argsort(stable=True)[:count]
    ranks = module.scale * scores(module.score, h)
    alpha = ranks.relu() if isinstance(module.score, gk.scores.WeightedL1) else ranks
    s = normalize(alpha, module.sparsifier, module.k, ranks, module.ties)
    s = s * torch.isin(torch.arange(len(x)), rows)[:, None]
    penalty, fusion = regularizer(module.regularizer, s, x, rows), module.fusion
    s = (s + s.T) / 2 if module.symmetric else s
    if fusion.kind in ("learned", "average"):
        fused = s if fusion.kind == "learned" else (s + a) / 2
    else:  # Eq. 9
        z = fusion.bias + (h @ fusion.weight if fusion.kind == "feature" else 0)
        gates = F.softplus(z) / log(2)
        fused = fusion.start * gates[:, :1] * s + gates[:, 1:] * a
    return fused, penalty


def normalized(a):
    a = a + torch.eye(len(a))  # Eq. 15
    d = a.sum(1).rsqrt().diag()
    return d @ a @ d


def gcn(layer, x, a):
    return normalized(a) @ x @ layer.weight + layer.bias


def context(module, x, a):
    x = F.normalize(x * module.rarity) if module.words else x
    return normalized(a).matrix_power(module.hops) @ (x @ module.basis - module.centre)


def disagreement(settings, logits, a):
    p = (settings.sharpness * logits).softmax(1)
    gaps = (a * (p[:, None] - p[None]).square().sum(-1)).sum(1)
    return settings.agreement * (gaps / a.sum(1).clamp_min(1e-6)).mean()


def conv(module, x, a, given):
    penalty = 0
    if module.learner is not None:
        features = x @ module.conv.weight if module.share_weight else None
        a, penalty = learner(module.learner, x, a, given, features)
    return gcn(module.conv, x, a), a, penalty


def pool(module, x, a, given):
    score = (x @ module.weight).sigmoid()  # Eq. 16
    idx = score.softmax(0).argsort(descending=True, stable=True)[: ceil(module.ratio * len(x))]
    x, a, given, penalty = x[idx] * score[idx, None], a[idx][:, idx], given[idx][:, idx], 0
    if module.learner is not None:
        a, penalty = learner(module.learner, x, a, given)
    return x, a, given, penalty


def readout(x, divisor=None):
    return torch.cat((x.sum(0) / (divisor or len(x)), x.max(0).values))  # Eq. 19


def dgsln(model, graph):
    """The logits and the sum of the layers' regularisers (Eq. 10)."""
    x, a = graph.x, adjacency_of(graph)
    given, total, outputs, pooling = a, 0, [], model.settings.pooling
    if model.context is not None:
        a, penalty = learner(model.learner, context(model.context, x, a), a, given)
        total = 0 if isinstance(model.learner.score, str) else penalty
    for depth, layer in enumerate(model.convs):
        logits, a, penalty = conv(layer, x, a, given)
        if depth < len(model.norms):
            logits = model.norms[depth](logits) + (x if model.settings.residual and depth else 0)
        x, total = F.leaky_relu(logits, 0.01 * (model.head is None)), total + penalty
        if pooling == "hierarchical":
            x, a, given, penalty = pool(model.pools[depth], x, a, given)
            total = total + penalty
        outputs.append(x)
    if model.head is None:
        return logits, total + disagreement(model.settings, logits, a)
    if pooling == "global":
        x = pool(model.pools[0], torch.cat(outputs, 1), a, given)[0]
    divisor = model.mean_size if model.settings.readout == "sum" else None
    summary = sum(readout(x, divisor) for x in (outputs if pooling == "hierarchical" else [x]))
    return model.head(summary)[None], total


def hgpsl(model, graph):
    x, a, settings, summary = graph.x, adjacency_of(graph), model.settings, 0
    for depth, layer in enumerate(model.convs):
        x = gcn(layer, x, a).relu()
        if depth < len(model.pools):
            d = a.sum(1).rsqrt().nan_to_num(posinf=0).diag()
            information = (x - d @ a @ d @ x).abs().sum(1)
            idx = information.argsort(descending=True, stable=True)[: ceil(settings.ratio * len(x))]
            x = x[idx]
            alpha = scores(model.pools[depth].score, x) + a[idx][:, idx]
            a = normalize(alpha, settings.sparsifier, settings.k)
        summary = summary + readout(x)
    return model.head(summary)[None], 0


def shaken(module):
    """`module` in float64, with no parameter left at a special starting value."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def assert_same(ours, theirs, inputs):
    """Equal outputs, and equal gradients of a random mix of them in `inputs`."""
    ours, theirs = ([torch.as_tensor(y).double() for y in ys] for ys in (ours, theirs))
    torch.testing.assert_close(ours, theirs)
    mix = [torch.randn_like(y) for y in ours]
    gradients = [
        torch.autograd.grad(
            sum((y * w).sum() for y, w in zip(ys, mix, strict=True)), inputs, materialize_grads=True
        )
        for ys in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients)
