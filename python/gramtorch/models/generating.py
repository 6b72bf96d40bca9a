"""The model's own output for a prompt, with no sampling."""

from collections.abc import Mapping
from typing import Any

import torch

from gramtorch.models import structure
from gramtorch.models.patching import evaluating, reserved


def greedy_reply(model: Any, tokenizer: Any, prompt: list[int], most: int) -> list[int]:
    """Return up to `most` tokens that follow the prompt. An end token counts only if it is all."""
    import transformers

    transformer, limits = structure.transformer_of(model), structure.limits(model)
    if limits.context is not None and not limits.encoder_decoder:
        most = min(most, limits.context - len(prompt))
    if not prompt or most < 1:
        raise ValueError(
            f"expected a prompt that leaves room for a reply, got {len(prompt)} tokens"
        )
    if structure.device_of(model).type == "meta":  # A plan needs only the longest reply's length.
        return [prompt[-1]] * most
    own = transformer.generation_config
    ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    ends = [token for token in (*ends, tokenizer.eos_token_id) if token is not None]
    # A checkpoint's own settings may sample, or penalise repeats.
    settings = transformers.GenerationConfig(
        max_new_tokens=most,
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        no_repeat_ngram_size=0,
        use_cache=True,
        eos_token_id=ends or None,
        pad_token_id=limits.pad_id,
        decoder_start_token_id=own.decoder_start_token_id,
    )
    ids = torch.tensor([prompt], device=next(model.parameters()).device)
    with reserved(model), evaluating(model):
        output = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=settings
        )
    reply = output[0, 1 if limits.encoder_decoder else len(prompt) :].tolist()
    return reply[:-1] if len(reply) > 1 and reply[-1] in ends else reply


def likeliest_class(model: Any, inputs: Mapping[str, Any]) -> int:
    device = next(model.parameters()).device
    if device.type == "meta":
        return 0
    with reserved(model), evaluating(model), torch.no_grad():
        tensors = {key: torch.tensor([value], device=device) for key, value in inputs.items()}
        return int(model(**tensors).logits.argmax())
