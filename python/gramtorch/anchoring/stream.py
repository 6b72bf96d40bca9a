"""The base model's own answers, and a stream of documents with them mixed in."""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gramtorch.anchoring.prompts import GENERIC
from gramtorch.compat import extra
from gramtorch.data import documents
from gramtorch.data.chats import require_template
from gramtorch.data.documents import Docs
from gramtorch.data.fields import IGNORED, Rules
from gramtorch.models import adapters, structure
from gramtorch.models.patching import evaluating

Example = dict[str, list[int]]


def own_answers(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[str] = GENERIC,
    *,
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    batch_size: int = 16,
) -> list[Example]:
    """Return each prompt in the chat template with the base model's answer, which is labelled.

    Adapters are off while it answers. An answer that is cut short gets no end token.
    """
    require_template(tokenizer)
    if isinstance(prompts, str) or not len(prompts):
        raise ValueError(f"prompts: expected a list of at least one text, got {prompts!r:.40}")
    speaker: Any = structure.unwrap(model)
    ends = speaker.generation_config.eos_token_id
    ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    pad, device = min(ends, default=0), next(speaker.parameters()).device
    sampling = (
        {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    )
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    asked = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    examples = []
    with adapters.adapters_off(speaker), evaluating(speaker), torch.random.fork_rng():
        torch.manual_seed(seed)
        for start in range(0, len(asked), batch_size):
            batch = asked[start : start + batch_size]
            rows = [torch.tensor(ids, device=device) for ids in batch]
            padded = nn.utils.rnn.pad_sequence(rows, True, -1, "left")
            output = speaker.generate(
                input_ids=padded.where(padded >= 0, pad),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=max_new_tokens,
                eos_token_id=sorted(ends) or None,
                pad_token_id=pad,
                use_cache=True,
                **sampling,
            )
            for ids, new in zip(batch, output[:, padded.shape[1] :].tolist(), strict=True):
                answer = new[: next((i + 1 for i, token in enumerate(new) if token in ends), None)]
                examples.append(
                    {"input_ids": ids + answer, "labels": [IGNORED] * len(ids) + answer}
                )
    return examples


def mix(docs: Docs, anchors: Docs, share: float = 0.2, seed: int = 0) -> Any:
    """Return a shuffled `datasets.Dataset` with every document once, and anchors mixed in.

    `share` of its examples are anchors, which repeat evenly if there are too few. Trainer takes it
    with `DataCollatorForSeq2Seq`.
    """
    datasets = extra("datasets", "anchoring.mix")
    if not 0 <= share < 1:
        raise ValueError(f"share: expected a number from 0 to below 1, got {share}")
    rules, generator = Rules(structure.Limits(None, None, 0, False)), random.Random(seed)
    stream = documents.read("docs", docs, rules)
    if count := round(len(stream) * share / (1 - share)):
        pool = documents.read("anchors", anchors, rules)
        stream += itertools.islice(itertools.cycle(generator.sample(pool, len(pool))), count)
    generator.shuffle(stream)
    return datasets.Dataset.from_list([_example(doc.fields) for doc in stream])


def _example(fields: Mapping[str, torch.Tensor]) -> Example:
    lists = {key: value.tolist() for key, value in fields.items()}
    return lists | {"attention_mask": [1] * len(lists["input_ids"])}
