"""The tracing score from plain autograd in float64, one document at a time."""

import copy

import torch

OUTPUTS = "o_proj", "attn.c_proj", "attention.dense", "out_proj", "attention.output.dense", "n.o"
OUTPUTS += "pooler.dense", "classifier", "score"


def margins(logits, targets):
    rest = logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)
    return rest - logits.gather(1, targets[:, None])[:, 0]


def tensors(model, doc):
    device = next(model.parameters()).device
    return {key: torch.as_tensor(value, device=device)[None] for key, value in doc.items()}


def token_margins(model, doc):
    """The margin loss of each token after the first, which is 0 where there is no label."""
    doc = tensors(model, doc)
    labels = doc.get("labels", doc["input_ids"])[0, 1:]
    logits = model(input_ids=doc["input_ids"]).logits[0, -len(labels) - 1 : -1]
    return margins(logits, labels.clamp(min=0)) * (labels != -100) / (labels != -100).sum()


def causal_margin(model, doc):
    return token_margins(model, doc).sum()


def signals(model, layers, doc, loss):
    """Each layer's x and dy, with a row for each token of each call."""
    seen = {layer: [] for layer in layers}

    def keep(layer, args, y):
        if torch.is_grad_enabled():
            seen[layer].append((args[0].detach(), y.requires_grad_()))
            y.retain_grad()
        return y.clone()

    hooks = [layer.register_forward_hook(keep) for layer in layers]
    loss(model, doc).backward()
    for hook in hooks:
        hook.remove()
    calls = ([(x, y.grad) for x, y in seen[layer]] for layer in layers)
    return [
        [
            torch.cat([t.reshape(-1, t.shape[-1]) for t in side]).double()
            for side in zip(*own, strict=True)
        ]
        for own in calls
    ]


def whitener(covariance, tokens):
    values, vectors = torch.linalg.eigh(covariance)
    damped = values + values[-tokens:].mean()
    return vectors * (damped * (values / damped).sum()).rsqrt()


def trace_gram(
    model,
    docs,
    queries=(),
    loss=causal_margin,
    names=OUTPUTS,
    sample=None,
    wide=True,
    normalised=True,
):
    """The cosines of the documents and then the queries. `sample` sets the whitening."""
    model = copy.deepcopy(model).double() if wide else copy.deepcopy(model)
    layers = [layer for name, layer in model.named_modules() if name.endswith(names)]
    each = [signals(model, layers, doc, loss) for doc in [*docs, *queries]]
    gram = 0
    for layer in zip(*each, strict=True):
        chosen = [layer[i] for i in sample or range(len(docs))]
        x, dy = map(torch.cat, zip(*chosen, strict=True))
        x = x[dy.any(1)]
        right, left = whitener(x.T @ x / len(x), len(x)), whitener(dy.T @ dy, len(x))
        features = torch.stack([((dy @ left).T @ (x @ right)).flatten() for x, dy in layer])
        gram = gram + features @ features.T
    return gram / gram.diagonal().outer(gram.diagonal()).sqrt() if normalised else gram
