"""Give a prompt with images to vLLM or SGLang, which run the model's processor themselves."""

import json
from collections.abc import Sequence
from typing import Any

from megalign.data.images.image import ImageSpan
from megalign.data.images.parts import data_url
from megalign.data.images.processor import ImageProcessor


def data_urls(spans: Sequence[ImageSpan]) -> list[str]:
    """Return the images upright and in RGB, so that a server's own handling of EXIF and transparency has no effect."""
    return [data_url(span.image.png()) for span in spans]


def resolution_flags(engine: str, processor: ImageProcessor, max_tokens: int | None) -> dict[str, str]:
    """Return the flags under which a server's processor gives an image at most `max_tokens` tokens."""
    if not (options := processor.options(max_tokens)):
        return {}
    if engine == "vllm":
        return {"--mm-processor-kwargs": json.dumps(options)}
    return {"--mm-process-config": json.dumps({"image": options})}


def with_one_token_per_image(prompt: list[int], spans: Sequence[ImageSpan]) -> list[int]:
    """Keep only the first token of each image's span. SGLang repeats it for each of the image's embeddings."""
    tokens = list(prompt)
    for span in reversed(spans):
        del tokens[span.start + 1 : span.stop]
    return tokens


def with_placeholders(
    prompt: list[int], spans: Sequence[ImageSpan], processor: ImageProcessor, tokenizer: Any
) -> list[int]:
    """Put the chat template's placeholder back in place of each image's text. vLLM expands it as the processor does.

    That text may have more tokens than the span, and its first and last may have merged with their neighbours, as
    Gemma's line breaks do. So those tokens are decoded and encoded again. All the others keep their ids.
    """
    windows: list[tuple[int, int, list[str]]] = []
    for span in spans:
        text = processor.layout(span.image).text
        ids = tokenizer.encode(text, add_special_tokens=False)
        start = max(0, span.start - ids.index(processor.image_token))
        stop, texts = span.stop + ids[::-1].index(processor.image_token), [text]
        if windows and start < windows[-1][1]:
            start, _, earlier_texts = windows.pop()
            texts = [*earlier_texts, text]
        windows.append((start, stop, texts))
    tokens = list(prompt)
    for start, stop, texts in reversed(windows):
        window = tokenizer.decode(prompt[start:stop], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        for text in texts:
            window = window.replace(text, processor.placeholder, 1)
        tokens[start:stop] = tokenizer.encode(window, add_special_tokens=False)
    return tokens
