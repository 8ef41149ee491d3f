"""The ways in which rows attach images: content parts, and a column whose images fill the messages' placeholders."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalign.data.fields import (
    IMAGE_PART_TYPES,
    IMAGE_SOURCE_KEYS,
    Message,
    content_parts,
    content_text,
    is_missing,
    is_serialised_chat,
    mapped_fields,
    plain_keys,
    structured,
)
from megalign.data.images.loading import ImageLoader, embedded_bytes, image_source, looks_like_image, short_name
from megalign.data.images.parts import Part, image_parts, is_image_part, map_chat_images
from megalign.data.images.store_files import ImageFiles
from megalign.data.location import Row, RowLocation, RowWithoutNulls
from megalign.data.settings import Data

PLACEHOLDER = "<image>"
"""What LLaMA-Factory, verl and LLaVA write in a text where an image goes, whatever the model."""
IMAGE_COLUMNS = ("images", "image")
OTHER_MEDIA = ("video", "audio")
UNUSED_MEDIA = "a column of images, video or audio"
"""What is reported as left out of a row that is read as text, although it seems to have more."""
NO_IMAGE = "an image for a placeholder"
"""What is reported as left out of a row that spells `<image>` but has no images."""


def row_folder(location: RowLocation) -> Path:
    """Return the folder from which a row's relative paths start: that of its file, or of its saved dataset."""
    path = ImageLoader.path_of(location.path, Path())
    folder = ImageLoader.path_of(location.path.partition(":")[0], Path())
    return path.parent if path.is_file() else folder if folder.is_dir() else Path()


@dataclass(frozen=True)
class RowImages:
    """Finds the images of rows under a run's `data` settings."""

    settings: Data

    @property
    def is_enabled(self) -> bool:
        """False if `data.columns.images` is empty, which reads the rows as text, whatever their columns."""
        return self.settings.columns.get("images") != ""

    def column(self, row: Row) -> list[Any]:
        """Return the values in a row's column of images."""
        name = self._column_name(row)
        value = structured(mapped_fields(row, {"images": name})["images"]) if name else None
        return [each for each in (value if isinstance(value, list) else [value]) if not _is_blank(each)]

    def stored(self, row: Row, files: ImageFiles) -> Row:
        """Move a row's embedded images to `files`, so that the rows which wait to be tokenised are small."""

        def store(value: Any, in_column: bool) -> Any:
            # A bad value is left as it is, and `loaded` reports it later with its location.
            with suppress(ValueError):
                if content := embedded_bytes(image_source(value)):
                    return files.add(content)
            return value

        return self._map(row, store)

    def loaded(self, row: Row, location: RowLocation, loader: ImageLoader) -> Row:
        """Return a row with a checked image part in place of each of its images."""

        def load(value: Any, in_column: bool) -> Any:
            folder = row_folder(location)
            is_named = not in_column or "images" in self.settings.columns
            if is_named or looks_like_image(value) or loader.is_file(value, folder):
                return loader.load(value, folder)
            return value

        return self._map(row, load)

    def placed(self, chat: list[Message], row: Row) -> list[Message]:
        """Return a chat with the images of a loaded row's column in their places.

        The places are the image parts that have no image or, if there are none, each `<image>` in a text. If the chat
        has neither, all the images go before the text of the first user message, as in TRL.
        """
        values, parts = self.column(row), image_parts(chat)
        places = sum(not is_image_part(part) for part in parts)
        if values and not places:
            chat = [_with_placeholders_as_parts(message) for message in chat]
            places = len(image_parts(chat)) - len(parts)
        if unknown := [value for value in values if not is_image_part(value)]:
            if places or len(unknown) < len(values):
                raise ValueError(f"cannot read the image {short_name(unknown[0])}: there is no such file")
            return chat
        if values and not places and not parts:
            first = next((index for index, message in enumerate(chat) if message["role"] == "user"), None)
            if first is not None:
                content = [*values, *content_parts(chat[first]["content"])]
                return [*chat[:first], chat[first] | {"content": content}, *chat[first + 1 :]]
        if places != len(values):
            raise ValueError(
                f"the row has {_counted(len(values), 'image')} in its column {self._column_name(row) or 'images'!r}, "
                f"but its messages have {_counted(places, 'placeholder')}"
            )
        remaining = iter(values)
        return map_chat_images(chat, lambda part: part if is_image_part(part) else next(remaining))

    def warnings(self, chat: list[Message], row: Row, are_read: bool) -> list[str]:
        """Return `[UNUSED_MEDIA]` or `[NO_IMAGE]` if a chat that has no images was probably meant to have some.

        `are_read` says whether this run loads images at all.
        """
        if not self.is_enabled or image_parts(chat):
            return []
        if are_read and any(each["role"] == "user" and PLACEHOLDER in each["content"] for each in chat):
            return [NO_IMAGE]
        if "images" not in self.settings.columns and not has_media_column(row):
            return []
        values = self.column(row)
        has_images = bool(values) if are_read else any(map(looks_like_image, values))
        return [UNUSED_MEDIA] if has_images or other_media(chat, row) else []

    def has_places(self, chat: list[Message], row: Row) -> bool:
        """Return whether a chat has a placeholder that an image of the row's column must fill."""
        if self.column(row):
            chat = [_with_placeholders_as_parts(message) for message in chat]
        return not all(map(is_image_part, image_parts(chat)))

    def _column_name(self, row: Row) -> str | None:
        if "images" in self.settings.columns:
            return self.settings.columns["images"]
        fields = plain_keys(row)
        return next((name for name in IMAGE_COLUMNS if not _is_blank(fields.get(name))), None)

    def _map(self, row: Row, convert: Callable[[Any, bool], Any]) -> Row:
        """Apply `convert(value, in_column)` to each image of a row, whether it is in the column or in a message."""

        def convert_column(value: Any) -> Any:
            if not isinstance(value := structured(value), list):
                return value if _is_blank(value) else convert(value, True)
            return [each if _is_blank(each) else convert(each, True) for each in value]

        def convert_row(fields: Row) -> Row:
            if name := (self._column_name(fields) or "").strip().lower():
                fields = _map_field(fields, [name] if name in plain_keys(fields) else name.split("."), convert_column)
            return dict(_map_message_images(fields, lambda part: convert(part, False)))

        if not isinstance(row, RowWithoutNulls):
            return convert_row(row)
        converted = RowWithoutNulls(convert_row(row))
        converted.with_nulls = convert_row(row.with_nulls)
        return converted


def has_media_column(row: Row) -> bool:
    """Return whether a row has a column that is named for images, video or audio."""
    return any(str(key).strip().lower().removesuffix("s") in ("image", *OTHER_MEDIA) for key in row)


def other_media(chat: list[Message], row: Row) -> str | None:
    """Return `video` or `audio` if a row attaches one as LLaMA-Factory and verl do, with a column and a placeholder."""
    fields = plain_keys(row)
    for kind in OTHER_MEDIA:
        has_column = any(not _is_blank(fields.get(name)) for name in (kind, f"{kind}s"))
        if has_column and any(f"<{kind}>" in content_text(message["content"]) for message in chat):
            return kind
    return None


def _is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_blank, value.values()))
    return is_missing(value) or value == [] or (isinstance(value, str) and value.strip() in ("", "[]"))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _with_placeholders_as_parts(message: Message) -> Message:
    """Split a message's texts at each `<image>`. An assistant cannot write an image, so its text stays as it is."""
    if message["role"] == "assistant" or PLACEHOLDER not in content_text(message["content"]):
        return message
    parts: list[Part] = []
    for part in content_parts(message["content"]):
        if part["type"] != "text":
            parts.append(part)
            continue
        first, *others = part["text"].split(PLACEHOLDER)
        parts += content_parts(first)
        for text in others:
            parts += [{"type": "image"}, *content_parts(text)]
    return message | {"content": parts}


def _map_field(value: Any, keys: list[str], convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to the value that `keys` lead to through nested objects and lists."""
    if not keys:
        return convert(value)

    def visit(key: object, each: Any) -> Any:
        return _map_field(each, keys[1:], convert) if str(key).strip().lower() == keys[0] else each

    if isinstance(value := structured(value), dict):
        return {key: visit(key, each) for key, each in value.items()}
    return [visit(*item) for item in enumerate(value)] if isinstance(value, list) else value


def _map_message_images(value: Any, convert: Callable[[Part], Any], in_message: bool = False) -> Any:
    """Apply `convert` to each content part that has an image of its own, wherever `value` holds messages."""
    if isinstance(value, str):
        # A table may hold a chat as JSON text.
        if not in_message and "image" in value and is_serialised_chat(value):
            chat = structured(value)
            return converted if (converted := _map_message_images(chat, convert)) != chat else value
        return value
    if isinstance(value, list):
        return [_map_message_images(each, convert, in_message) for each in value]
    if not isinstance(value, dict):
        return value
    fields = plain_keys(value)
    if in_message:
        has_image = any(fields.get(key, "") != "" for key in IMAGE_SOURCE_KEYS)
        return convert(value) if has_image and str(fields.get("type")).lower() in IMAGE_PART_TYPES else value
    content_key = "content" if "role" in fields else "value" if "from" in fields else None
    return {
        key: _map_message_images(each, convert, str(key).strip().lower() == content_key) for key, each in value.items()
    }
