"""What a job's results depend on, so that a store from other inputs is refused."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.layers import compute_dtype
from gramtorch.compat import peft
from gramtorch.data.documents import Document
from gramtorch.files.digests import digest
from gramtorch.files.folder import Folder
from gramtorch.models import structure
from gramtorch.models.patching import has_hooks
from gramtorch.passes.gradients import squared_norms
from gramtorch.passes.route import Route
from gramtorch.preparation.engine import Engine
from gramtorch.preparation.fingerprints import fingerprints, is_versioned

_PROBES = 2


def settings(engine: Engine) -> dict[str, Any]:
    """Return hashes and settings that identify the weights and the loss."""
    model, own = engine.model, engine.loss.settings

    def weights() -> str:
        state = {k: v for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        return digest(state, [pair.scale for pair in peft.lora_pairs(model)])

    found = {
        "weights": engine.findings.recall("digest", weights),
        "trainable parameters": digest(
            {}, [b.name for b in engine.schema if b.param not in engine.schema.idle]
        ),
        "matmul type": str(compute_dtype(engine.schema.like)),
        "reduction": "loss_fn" if own.loss_fn else own.reduction or "mean",
    }
    if any(doc.task == "preference" for doc in engine.docs + (engine.queries or [])):
        return found | {"beta": own.dpo_beta}
    return found


def of_code(engine: Engine) -> dict[str, Any]:
    """Return hashes of the model's configuration and the loss functions. Ranks may differ here."""
    shortest = min(engine.docs, key=lambda doc: doc.size)
    docs = [shortest, *(engine.queries or [])[: bool(engine.loss.settings.query_loss_fn)]]
    functions = {name: engine.loss.user_loss(name) for name in ("loss_fn", "query_loss_fn")}
    find = partial(fingerprints, engine.model, functions, lambda: engine.losses(docs))
    # A function may reach values outside the model, which can change at any time.
    return find() if any(functions.values()) else engine.findings.recall("code", find)


def of_documents(docs: Sequence[Document]) -> str:
    return digest({}, [doc.key for doc in docs])


def claim_or_verify(
    folder: Folder,
    engine: Engine,
    key: Mapping[str, Any],
    find: Callable[[str], Document | None] = lambda key: None,
    **notes: Any,
) -> None:
    """Claim a new folder, with `notes` in its manifest, or check an old one against `key`.

    No hash sees all that code can reach. So the manifest also keeps the losses and gradient norms
    of a few probe documents, the first two and the longest, and those are computed again.
    `find` returns, by its key, such a document that the engine may lack.
    """
    found = folder.manifest()
    if found is None:
        docs = [*dict.fromkeys([*engine.docs[:_PROBES], max(engine.docs, key=lambda d: d.size)])]
        facts = {**key, **notes, "witnesses": [doc.key for doc in docs]}
        folder.claim({"testimony": _probe_values(engine, docs)}, facts)
        return
    tensors, facts = found
    folder.compare(facts, {name: value for name, value in key.items() if not is_versioned(name)})
    known = {doc.key: doc for doc in engine.docs if doc.key in facts["witnesses"]}
    probes: list[Any] = [known.get(key) or find(key) for key in facts["witnesses"]]
    if None in probes:
        raise folder.refusal("some of its documents are missing or changed")
    # The longest is there for settings that depend on length, which these hashes cover.
    hashed = key.keys() <= facts.keys() and _is_stock(engine)
    rows = [min(range(len(probes)), key=lambda i: probes[i].size)] if hashed else range(len(probes))
    now, then = _probe_values(engine, [probes[i] for i in rows]), tensors["testimony"][list(rows)]
    narrow = any(dtype.itemsize < 4 for dtype in engine.loss.caller.dtypes)
    if not torch.allclose(now, then, rtol=0.05 if narrow else 1e-3, atol=1e-6):
        raise folder.refusal("the loss or the model's configuration changed")
    folder.compare(facts, {name: value for name, value in key.items() if name in facts})


def _is_stock(engine: Engine) -> bool:
    """Return whether the loss has no code of the user's, in a function, a class or a hook."""
    hooked = any(map(has_hooks, structure.modules(engine.model)))
    return engine.loss.caller.interface.stock and not (engine.loss.settings.loss_fn or hooked)


def _probe_values(engine: Engine, docs: Sequence[Document]) -> Tensor:
    rows = []
    for doc in docs:
        route = engine.routes.get(doc.form) or Route("autograd", engine.loss)
        outcome = route.run(engine.schema, [doc], engine.schema.allocate(1))
        norm = squared_norms(outcome.gradients).sqrt()
        rows.append(torch.cat([outcome.losses.cpu().double(), norm.cpu().double()]))
        if not rows[-1].isfinite().all():
            raise doc.error(
                "expected a finite loss and gradient, got a non-finite one (NaN or inf)"
            )
    return torch.stack(rows)
