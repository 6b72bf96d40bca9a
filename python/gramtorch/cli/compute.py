"""From records to a Gram file's contents."""

from importlib.metadata import version
from typing import Any

import gramkernels
from gramtorch import job
from gramtorch.cli import models, terminal
from gramtorch.cli.encoding import encode
from gramtorch.cli.gramfile import GramFile
from gramtorch.cli.records import Record, fingerprint
from gramtorch.documents import DocumentError


def run(
    choice: models.Choice,
    sources: dict[str, list[Record]],
    options: dict[str, Any],
    memory: str | None = None,
) -> GramFile:
    """`sources` has "docs" and maybe "queries". The `options` of `gram` are recorded."""
    model, tokenizer, facts = models.load(choice)
    tokens = {name: [encode(tokenizer, record) for record in own] for name, own in sources.items()}
    with terminal.progress_bar(sum(map(len, sources.values()))) as advance:
        try:
            gram = job.gram(
                model,
                tokens["docs"],
                tokens.get("queries"),
                memory=memory,
                progress=advance,
                **options,
            )
        except DocumentError as error:
            raise ValueError(f"{sources[error.source][error.index].place}: {error}") from None
    facts |= options | {
        "gramkernels": version("gramkernels"),
        "backend": gramkernels.backend_for(gram),
    }
    for name, own in sources.items():
        facts[name] = {"sha256": fingerprint(own), "ids": [record.id for record in own]}
    return GramFile(gram.cpu(), facts)
