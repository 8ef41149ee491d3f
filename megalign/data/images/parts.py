"""How a message holds an image: as one of its content parts, in plain JSON.

The `content` of a message without images is a string. That of a message with images is a list of parts, as in
`transformers` and TRL:

    [{"type": "image", "path": "/data/cat.png", "blake2b": "...", "size": [640, 480], "max_tokens": null},
     {"type": "text", "text": "What is this?"}]

An image within a larger file also has an `offset` and a `length`, and one in memory has a data `url` and no `path`.
Such a part is trusted, so a chat from outside must first go through `ImageLoader.load_chat`.
"""

import base64
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from megalign.data.fields import Message, plain_keys
from megalign.data.images.image import FileRange, Image, media_type
from megalign.data.location import Row

Part = dict[str, Any]
DIGEST_KEY = "blake2b"
"""The key that marks a part whose image has been read, and that holds the hash of its content."""


def source_part(source: bytes | FileRange, digest: bytes) -> Part:
    """Return a part that says where an image's bytes are. It lacks the size, which only decoding gives."""
    if isinstance(source, bytes):
        return {"type": "image", "url": data_url(source), DIGEST_KEY: digest.hex()}
    within = {"offset": source.offset, "length": source.size} if source.size >= 0 else {}
    return {"type": "image", "path": str(source.path), **within, DIGEST_KEY: digest.hex()}


def image_part(image: Image) -> Part:
    """Return the content part that stands for an image."""
    return source_part(image.source, image.digest) | {"size": list(image.size), "max_tokens": image.max_tokens}


def part_source(part: Part) -> bytes | FileRange:
    """Return the bytes of a part's image, or the place to read them from."""
    if "url" in part:
        return base64.b64decode(part["url"].partition(",")[2])
    return FileRange(Path(part["path"]), part.get("offset", 0), part.get("length", -1))


def part_image(part: Part) -> Image:
    """Return the image that a part stands for, without reading any file."""
    if DIGEST_KEY not in part:
        raise ValueError("a message has an image part with no image")
    width, height = part.get("size", (0, 0))
    return Image(bytes.fromhex(part[DIGEST_KEY]), (width, height), part.get("max_tokens"), part_source(part))


def data_url(content: bytes) -> str:
    return f"data:{media_type(content) or 'image/png'};base64,{base64.b64encode(content).decode()}"


def is_image_part(value: Any) -> bool:
    """Return whether a value is a part that `image_part` or `source_part` has made."""
    return isinstance(value, dict) and DIGEST_KEY in value and value.get("type") == "image"


def image_parts(chat: Iterable[Message]) -> list[Part]:
    """Return the image parts of all the messages, in order."""
    contents = (message["content"] for message in chat if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if part["type"] == "image"]


def chat_images(chat: Iterable[Message]) -> list[Image]:
    """Return the images of all the messages, in order."""
    return [part_image(part) for part in image_parts(chat)]


def map_images(value: Any, convert: Callable[[Part], Any]) -> Any:
    """Return a copy of a JSON value, such as a chat or a row, with `convert(part)` in place of each image."""
    if is_image_part(value):
        return convert(value)
    if isinstance(value, dict):
        return {key: map_images(each, convert) for key, each in value.items()}
    return [map_images(each, convert) for each in value] if isinstance(value, list) else value


def map_chat_images(chat: Iterable[Message], convert: Callable[[Part], Any]) -> list[Message]:
    """Return a chat with `convert(part)` in place of each image part. A tool call's arguments stay as they are."""
    return [
        message | {"content": [convert(part) if part["type"] == "image" else part for part in message["content"]]}
        if image_parts([message])
        else message
        for message in chat
    ]


def without_image_data(chat: Iterable[Message]) -> list[Message]:
    """Return a chat to be saved, in which each image has only its hash, its size, and the path of a file of its own."""

    def convert(part: Part) -> Part:
        keys = ("type", DIGEST_KEY, "size") if "length" in part else ("type", DIGEST_KEY, "size", "path")
        return {key: part[key] for key in keys if key in part}

    return map_chat_images(chat, convert)


def with_data_urls(chat: list[Message]) -> list[Message]:
    """Return a chat in OpenAI's form, for a server that cannot read our files. Each image is an upright RGB PNG."""
    return map_chat_images(chat, lambda part: _openai_part(data_url(part_image(part).png())))


def with_pillow_images(value: Any) -> Any:
    """Return a row or a chat as TRL gives it to a user's function.

    An image in a column becomes a Pillow image, and one in a message becomes `{"type": "image", "image": IMAGE}`.
    """
    return for_user_code(value, lambda part: part_image(part).decode())


def with_image_urls(row: Row) -> Any:
    """Return a row for an OpenAI client. An image becomes a data URL, which in a message is an `image_url` part."""
    return for_user_code(row, lambda part: data_url(part_image(part).read()), _openai_part)


def for_user_code(
    value: Any,
    convert: Callable[[Part], Any],
    as_part: Callable[[Any], Part] = lambda image: {"type": "image", "image": image},
) -> Any:
    """Return a copy of a row or a chat with `convert(part)` in place of each image.

    In a message's content, `as_part` then wraps that result in a content part. Tool calls stay as they are.
    """
    if is_image_part(value):
        return convert(value)
    if isinstance(value, list):
        return [for_user_code(each, convert, as_part) for each in value]
    if not isinstance(value, dict):
        return value
    # A row may have a column named `role` or `from` too, which alone does not make it a message.
    keys = (fields := plain_keys(value)).keys()
    if keys & {"role", "from"} and keys & {"content", "value", "tool_calls", "function_call"}:
        content = fields.get("content", fields.get("value"))
        return {
            key: map_images(each, lambda part: as_part(convert(part))) if each is content else each
            for key, each in value.items()
        }
    return {key: for_user_code(each, convert, as_part) for key, each in value.items()}


def _openai_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}
