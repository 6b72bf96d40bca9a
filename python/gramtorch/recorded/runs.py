"""Loads a checkpoint together with what its run recorded."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from gramtorch.data import texts
from gramtorch.models import folders, loading, structure
from gramtorch.models.loading import Choice
from gramtorch.recorded import encodings
from gramtorch.recorded.dialects import Settings
from gramtorch.recorded.settings import recorded_in


@dataclass(frozen=True, eq=False)
class Run:
    """The result of `load_checkpoint`.

    Attributes:
        model: the model in eval mode. Its trainable parameters are those that the run trained.
        args: the run's settings, as `predict` takes them. It is None if the checkpoint has none.
    """

    model: Any = field(repr=False)
    args: Settings | None = field(repr=False)
    facts: dict[str, Any]

    @cached_property
    def tokenizer(self) -> Any:
        """The tokenizer that was saved with the checkpoint, or else that of its base."""
        return self.processor(images=False)

    def processor(self, *, images: bool) -> Any:
        """Load the tokenizer, or the processor for `images`, with a recipe's own template."""
        found, args = loading.load_processor(self.facts, images=images), self.args or {}
        if args.get("chat_template"):
            found.chat_template = args["chat_template"]
        if args.get("eos_token"):
            getattr(found, "tokenizer", found).eos_token = args["eos_token"]
        return found

    def check_experts(self) -> None:
        """Refuse a DPO run with the experts' balancing loss, which is not modelled for pairs."""
        args, config = self.args or {}, structure.text_config(self.model)
        if args.get("trainer") == "DPO" and encodings.auxiliary_weight(args, config):
            raise ValueError(
                "expected a run whose loss is modelled, got DPO with the experts' balancing loss, "
                "router_aux_loss_coef. To leave that out, pass --loss-type sigmoid."
            )

    def encode(
        self,
        rows: Iterable[Mapping[str, Any] | str],
        *,
        queries: bool = False,
        loss_type: str | None = None,
    ) -> list[dict[str, Any]]:
        """Return the documents that the run made of these rows, each with the run's own loss.

        A row that the trainer dropped keeps its place, with a `loss_weight` of 0.

        Args:
            queries: score the rows' replies as they are written, with no end token and no limit.
                A prompt alone then gets the model's own greedy reply.
            loss_type: "nll", or a loss of DPO, in place of a run's own loss that is not modelled.
        """
        rows = list(rows) if not isinstance(rows, Mapping | str) else rows
        images = any(isinstance(row, Mapping) and row.keys() & {"image", "images"} for row in rows)
        processor = self.processor(images=True) if images else self.tokenizer
        if not loss_type:
            self.check_experts()
        encoding = encodings.encoding_of(self.args or {"trainer": "Trainer"}, loss_type)
        encoding = encoding.for_queries() if queries else encoding
        return texts.encoded(texts.Encoder(processor, encoding, self.model), rows)


def load_checkpoint(
    folder: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    fresh: bool = False,
    dtype: str = "float32",
    device: str | None = None,
    quantize: str | None = None,
) -> Run:
    """Load a checkpoint, or the last one in a run's folder, with the settings that it recorded.

    Weights come from safetensors, and no code of the files or of a hub is run.

    Args:
        base: where an adapter's base model is, if not where the adapter says.
        fresh: take the untrained adapter that the checkpoint's configuration describes, from the
            run's seed. A prediction of the run starts there.
        dtype: "float32", "bfloat16" or "float16", for the base model.
        device: where the model goes. The default is a GPU if there is one.
        quantize: "nf4", "nf4-double", "fp4" or "int8", if the run quantised its base on loading.
    """
    choice = Choice(os.fspath(folder), dtype=dtype, device=device, quantize=quantize, fresh=fresh)
    return opened(choice._replace(base=None if base is None else os.fspath(base)), adapted=False)


def recorded_by(name: str) -> Settings | None:
    """Return what a model's folder records of its run. A hub's model is taken to have no record."""
    return recorded_in(folders.weights_folder(Path(name))) if Path(name).is_dir() else None


def opened(choice: Choice, recipe: Settings | None = None, *, adapted: bool = True) -> Run:
    """Load a model. A `recipe` stands in for its own record, and may describe its adapter.

    Unless it is to be `adapted`, a model with no adapter stays as it is.
    """
    own = recorded_by(choice.name)
    args = recipe or own
    if Path(choice.name).is_dir():
        choice = choice._replace(name=str(folders.weights_folder(Path(choice.name))))
    adapter = encodings.adapter_of(args or {}) if choice.rank is None else None
    trained_whole = own is not None or (args or {}).get("use_peft") is False
    model, facts = loading.load(
        choice._replace(
            adapter=adapter,
            quantize=choice.quantize or encodings.quantisation_of(args or {}),
            seed=args.get("seed", 42) if args and choice.fresh else choice.seed,
        ),
        adapted=adapted and not (trained_whole and choice.rank is None and adapter is None),
    )
    if args and args["trainer"] == "SFT":
        config = structure.text_config(model)
        if weight := encodings.auxiliary_weight(args, config):
            config.output_router_logits, config.router_aux_loss_coef = True, weight
            for module in model.modules():
                if "router_aux_loss_coef" in vars(module):
                    module.router_aux_loss_coef = weight
    return Run(model.eval(), args, facts)
