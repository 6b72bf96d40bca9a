"""Fine-tuning in plain torch, a document at a time."""

import copy

import torch

import gramtorch
from tests.support.models import mean_loss


def plain_optimizers(model, name, lr):
    params = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if name == "riemannion":
        return [gramtorch.Riemannion(model, lr)]
    if name != "muon":
        return [{"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[name](params.values(), lr)]
    hidden = [n for n, p in params.items() if p.ndim == 2 and "embed" not in n]
    rest = [p for n, p in params.items() if n not in hidden]
    muon = torch.optim.Muon([params[n] for n in hidden], lr, weight_decay=0)
    return [muon, torch.optim.Adam(rest, lr)] if rest else [muon]


def all_losses(model, docs):
    with torch.no_grad():
        return torch.stack([mean_loss(model, doc) for doc in docs])


def plain_retrain(model, docs, subsets, optimizer, lr, steps, after_step=lambda model: None):
    before, rows = all_losses(model, docs), []
    for members in subsets:
        own = copy.deepcopy(model)
        optimizers = plain_optimizers(own, optimizer, lr)
        for _ in range(steps):
            own.zero_grad()
            torch.stack([mean_loss(own, docs[i]) for i in members]).mean().backward()
            for each in optimizers:
                each.step()
            after_step(own)
        rows.append(all_losses(own, docs) - before)
    return torch.stack(rows)
