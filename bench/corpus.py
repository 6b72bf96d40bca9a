"""Real text for the studies, and a small language model that is trained on it here.

The text is Python's language reference, which ships with Python (Python Software Foundation
License).
"""

from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn


def text() -> str:
    """Repeated paragraphs count once."""
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def windows(ids: Sequence[int], length: int) -> Tensor:
    """(count, length), in a fixed shuffled order."""
    rows = torch.tensor(ids[: len(ids) // length * length]).view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def token_windows(name: str, length: int) -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return windows(tokenizer(text(), verbose=False)["input_ids"], length)


def small_model(data: Tensor, steps: int = 1500, seed: int = 0) -> nn.Module:
    """A byte-level Llama with two layers of width 64, trained on rows of `data`."""
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=data.shape[1],
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in range(steps):
        ids = data[torch.randint(len(data), (16,))]
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
    model.zero_grad()
    return model.eval()
