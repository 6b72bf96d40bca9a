"""Rows with images, as the inputs that a model's processor makes of them."""

import difflib
import io
from collections.abc import Mapping, Sequence
from typing import Any

from gramtorch.data.fields import IGNORED


def process(
    processor: Any, images: Sequence[Any], text: str | None, tokens: Mapping[str, list[int]]
) -> dict[str, Any]:
    """Return the inputs for a text with images, or for images alone.

    `tokens` are the text's own ids and labels. The processor puts more tokens in for each image.
    """
    if not (hasattr(processor, "image_processor") or hasattr(processor, "preprocess")):
        raise ValueError(
            "expected a model with an image processor for a row with images, got a tokenizer"
        )
    pictures = list(map(_opened, images))
    if text is None:
        return dict(processor(images=pictures, return_tensors="pt"))
    found = dict(
        processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")
    )
    ids = found["input_ids"][0].tolist()
    if IGNORED not in tokens["labels"]:
        return found | {"labels": ids}
    labels = [IGNORED] * len(ids)
    for old, new, size in difflib.SequenceMatcher(
        None, tokens["input_ids"], ids, False
    ).get_matching_blocks():
        labels[new : new + size] = tokens["labels"][old : old + size]
    return found | {"labels": labels}


def _opened(image: Any) -> Any:
    """Open a path, or the object in which Parquet holds an image. No URL is fetched."""
    from PIL import Image

    if isinstance(image, Image.Image):
        return image
    source = image
    if isinstance(image, Mapping):
        source = io.BytesIO(image["bytes"]) if image.get("bytes") else image.get("path")
    try:
        with Image.open(source) as opened:
            return opened.convert("RGB")
    except (OSError, AttributeError, Image.DecompressionBombError) as error:
        raise ValueError(f"expected an image or its path, got {image!r:.80}: {error}") from None
