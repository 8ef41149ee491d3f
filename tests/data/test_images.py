"""Rows with images, against the token ids that the processors of transformers give."""

import base64
import io
import json
import os
import shutil
import threading
import time
from contextlib import contextmanager
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoProcessor

from megalign.data import cache as token_cache
from megalign.data.chat import ChatEncoder
from megalign.data.dataset import load_datasets
from megalign.data.groups import RowEncoder
from megalign.data.images import loading
from megalign.data.images.image import FileRange
from megalign.data.images.parts import chat_images, with_data_urls, with_pillow_images
from megalign.data.settings import Data
from megalign.errors import UserError
from megalign.hf.checkpoint import HfCheckpoint
from megalign.recipes.kto import _mismatched_sample
from tests.datasets import load as load_as_text
from tests.templates import template_path
from tests.vision import IMAGE_TOKEN, VISION_FAMILIES, picture

CAT, DOG = picture(1), picture(2, (16, 32))
IMAGE = {"type": "image"}
open_checkpoint = cache(HfCheckpoint.open)


def text(value):
    return {"type": "text", "text": value}


def user(*parts):
    return {"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}


def assistant(content):
    return {"role": "assistant", "content": content}


def encoded(content):
    return base64.b64encode(content).decode()


def data_url(content):
    return f"data:image/png;base64,{encoded(content)}"


def write_rows(folder, *rows, name="rows.jsonl"):
    """Write the rows beside cat.png and dog.png."""
    folder.mkdir(exist_ok=True)
    for file, content in {"cat.png": CAT, "dog.png": DOG}.items():
        if not (folder / file).exists():
            (folder / file).write_bytes(content)
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / name


def load(model, path, kind="answer", limit=10**6, options=None, **settings):
    checkpoint, data = open_checkpoint(model), Data(train=str(path), **settings)
    chats = ChatEncoder.for_data(checkpoint.tokenizer(), data, checkpoint.stop_tokens(), checkpoint.image_processor)
    return load_datasets(RowEncoder(data, chats, kind, limit, checkpoint.config.vocab_size, **options or {}), 0)[0]


def expected_ids(model, chat, pictures, generation_prompt=False, **options):
    """Return the ids that the model's processor gives for a chat whose image parts hold `pictures`."""
    processor = cache_processor(model)
    chat = [each | {"content": [text(each["content"])]} if isinstance(each["content"], str) else each for each in chat]
    rendered = processor.apply_chat_template(chat, add_generation_prompt=generation_prompt)
    images = [[PIL.Image.open(io.BytesIO(each)) for each in pictures]] if pictures else None
    return list(processor(text=[rendered], images=images, add_special_tokens=False, **options)["input_ids"][0])


cache_processor = cache(AutoProcessor.from_pretrained)


def contents(sample):
    return [span.image.read() for span in sample.images]


def with_template(model, folder, name):
    """Copy a tiny model, and give it a published template."""
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(template_path(name).read_text())
    return folder


LONG_CHAT = [
    user(IMAGE, "A?"),
    assistant("a"),
    user("B\n", IMAGE, "\n", IMAGE),
    assistant("b"),
    user("C"),
    assistant("c"),
]
LONG_ROW = {"messages": LONG_CHAT, "images": ["cat.png", "dog.png", "cat.png"]}


def check_long_chat(model, tmp_path, options=None, **settings):
    path, pictures, options = write_rows(tmp_path, LONG_ROW), [CAT, DOG, CAT], options or {}
    whole, image_token = expected_ids(model, LONG_CHAT, pictures, **options), open_checkpoint(model).vision.image_token
    for variant in ({}, {"history": "whole"}, {"options": {"reward_model": True}}):
        ((sample,),) = load(model, path, **variant, **settings)
        assert (sample.tokens.tolist(), contents(sample)) == (whole, pictures)
        inside = np.concatenate([sample.tokens[span.start : span.stop] for span in sample.images])
        assert (inside == image_token).sum() == whole.count(image_token)
        assert all(sample.tokens[span.start] == sample.tokens[span.stop - 1] == image_token for span in sample.images)
    ((prompt,),) = load(model, path, "prompt", **settings)
    assert prompt.tokens.tolist() == expected_ids(model, LONG_CHAT[:-1], pictures, True, **options)
    assert prompt.images == sample.images


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_chat_of_several_turns_has_the_processors_ids(tiny_vision, tmp_path, family):
    check_long_chat(tiny_vision(family), tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [("idefics3", "idefics3"), ("smolvlm", "smolvlm"), ("qwen3_vl", "qwen3_vl"), ("gemma3", "gemma3")],
)
def test_published_templates_give_the_processors_prompt(tiny_vision, tmp_path, family, name):
    """The first two write nothing of a content that is a string."""
    model = with_template(tiny_vision(family), tmp_path / "model", name)
    chat = [{"role": "system", "content": "Be brief."}, *LONG_CHAT[:-1]]
    path = write_rows(tmp_path, LONG_ROW | {"messages": chat}, {"prompt": "Hello"})
    (with_images,), (without,) = load(model, path, "prompt")
    assert with_images.tokens.tolist() == expected_ids(model, chat, [CAT, DOG, CAT], True)
    assert without.tokens.tolist() == expected_ids(model, [user("Hello")], [], True)


def test_smolvlm_has_the_processors_ids(tmp_path):
    config = try_to_load_from_cache("HuggingFaceTB/SmolVLM-256M-Instruct", "config.json")
    if not isinstance(config, str):
        pytest.skip("SmolVLM-256M-Instruct has not been downloaded")
    check_long_chat(Path(config).parent, tmp_path, {"size": {"longest_edge": 1024}}, max_image_tokens=320)


def test_gemmas_newlines_merge_with_their_neighbours(tiny_vision, tmp_path):
    model = shutil.copytree(tiny_vision("gemma3"), tmp_path / "model")
    tokenizer = open_checkpoint(tiny_vision("gemma3")).tokenizer()
    tokenizer.add_tokens(["\n\n\n"])
    tokenizer.save_pretrained(model)
    chat = [user("Look:\n", IMAGE), assistant("a")]
    ((sample,),) = load(model, write_rows(tmp_path, {"messages": chat, "image": "cat.png"}))
    assert sample.tokens.tolist() == expected_ids(model, chat, [CAT])
    assert tokenizer.convert_tokens_to_ids("\n\n\n") in sample.tokens


def test_a_template_that_only_the_processor_has_is_used(tiny_vision, tmp_path):
    model = shutil.copytree(tiny_vision(), tmp_path / "model")
    (model / "chat_template.json").write_text(
        json.dumps({"chat_template": (model / "chat_template.jinja").read_text()})
    )
    (model / "chat_template.jinja").unlink()
    check_long_chat(model, tmp_path)

    # A tokenizer's own template may be one for text alone.
    other = shutil.copytree(model, tmp_path / "other")
    template = open_checkpoint(model).tokenizer().chat_template.replace("<image>", "")
    settings = json.loads((other / "tokenizer_config.json").read_text())
    (other / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    check_long_chat(other, tmp_path)


def test_each_branch_of_a_rewritten_history_has_its_own_images(tiny_vision, tmp_path):
    model = with_template(tiny_vision("qwen3_5"), tmp_path / "model", "qwen3_5_think")
    chat = [each | {"reasoning_content": "Hmm."} if each["role"] == "assistant" else each for each in LONG_CHAT]
    ((sample,),) = load(model, write_rows(tmp_path, LONG_ROW | {"messages": chat}))
    branches = list(sample.branches())
    assert [contents(branch) for branch in branches] == [[CAT], [CAT, DOG, CAT], [CAT, DOG, CAT]]
    for branch, turn in zip(branches, (1, 3, 5), strict=True):
        prompt = expected_ids(model, chat[:turn], contents(branch), True)
        assert branch.tokens[: branch.mask.argmax()].tolist() == prompt


QUESTION = user(IMAGE, IMAGE, "Which?")
NAMES = ["cat.png", "dog.png"]
CONVENTIONS = {
    "TRL's parts": {"messages": [QUESTION, assistant([text("Cat")])], "images": NAMES},
    "TRL's prompt": {"prompt": [QUESTION], "completion": [assistant("Cat")], "images": NAMES},
    "TRL's strings": {"prompt": [{"role": "user", "content": "Which?"}], "completion": "Cat", "images": NAMES},
    "a plain prompt": {"prompt": "Which?", "completion": "Cat", "Images": NAMES},
    "parts with paths": {
        "messages": [user(IMAGE | {"path": "cat.png"}, IMAGE | {"image": "dog.png"}, "Which?"), assistant("Cat")]
    },
    "a part and a column": {
        "messages": [user(IMAGE | {"url": "cat.png"}, IMAGE, "Which?"), assistant("Cat")],
        "image": "dog.png",
    },
    "ShareGPT": {
        "conversations": [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "Cat"}],
        "images": NAMES,
    },
    "Alpaca": {"instruction": "<image><image>Which?", "output": "Cat", "images": NAMES},
    "verl": {
        "prompt": [{"role": "user", "content": "<image><image>Which?"}],
        "response": "Cat",
        "images": [{"bytes": encoded(CAT), "path": "gone.png"}, {"image": "dog.png"}],
    },
    "bare base64": {
        "question": "Which?",
        "answer": "Cat",
        "images": [encoded(CAT), {"bytes": None, "path": "dog.png"}],
    },
    "OpenAI": {
        "messages": [
            user(
                {"type": "image_url", "image_url": {"url": data_url(CAT), "detail": "low"}},
                {"type": "input_image", "image_url": data_url(DOG)},
                {"type": "input_text", "text": "Which?"},
            ),
            assistant("Cat"),
        ]
    },
}


def check_which(model, path, count=1, **settings):
    """Check that each of `count` rows asks which of the cat and the dog it is, for SFT and for an online method."""
    answers, prompts = (load(model, path, kind, **settings) for kind in ("answer", "prompt"))
    assert len(answers) == len(prompts) == count
    for (sample,), (prompt,) in zip(answers, prompts, strict=True):
        assert sample.tokens.tolist() == expected_ids(model, [QUESTION, assistant("Cat")], [CAT, DOG])
        assert prompt.tokens.tolist() == expected_ids(model, [QUESTION], [CAT, DOG], True)
        assert contents(sample) == contents(prompt) == [each.read() for each in chat_images(prompt.chat)] == [CAT, DOG]
        assert all(isinstance(span.image.source, FileRange) for span in sample.images + prompt.images)
        assert prompt.text == "Which?"
        assert len(json.dumps([prompt.row, prompt.row_with_nulls])) < 2 * len(encoded(CAT))
    assert not answers.warnings()
    return answers


def test_every_convention_gives_the_same_sample(tiny_vision, tmp_path):
    check_which(tiny_vision(), write_rows(tmp_path / "data", *CONVENTIONS.values()), len(CONVENTIONS))


def test_tables_and_datasets_give_the_same_sample(tiny_vision, tmp_path):
    model, row = tiny_vision(), {"prompt": "Which?", "completion": "Cat", "note": None}
    fingerprint = check_which(model, write_rows(tmp_path, row | {"images": NAMES})).fingerprint()
    for number, images in enumerate(
        [[CAT, DOG], [{"bytes": CAT, "path": "x.png"}, {"bytes": None, "path": "dog.png"}]]
    ):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([row | {"images": images}]), tmp_path / f"{number}.parquet"
        )
    pd.DataFrame([row | {"images": NAMES}]).to_csv(tmp_path / "list.csv", index=False)
    pd.DataFrame([{"messages": json.dumps(CONVENTIONS["OpenAI"]["messages"])}]).to_csv(
        tmp_path / "chat.csv", index=False
    )
    pd.DataFrame([{"messages": json.dumps(CONVENTIONS["OpenAI"]["messages"])}]).to_parquet(tmp_path / "text.parquet")
    table = datasets.Dataset.from_list([CONVENTIONS["TRL's prompt"] | {"images": [CAT, DOG]}])
    table.cast_column("images", datasets.List(datasets.Image())).save_to_disk(tmp_path / "saved")
    for name in ("0.parquet", "1.parquet", "list.csv", "chat.csv", "text.parquet", "saved"):
        assert check_which(model, tmp_path / name).fingerprint() == fingerprint

    nested = write_rows(tmp_path, row | {"media": {"photos": [data_url(CAT), "dog.png"]}, "image": "unused.png"})
    check_which(model, nested, columns={"images": "media.photos"})


def test_pairs_rankings_and_verdicts_keep_their_images(tiny_vision, tmp_path):
    model, question = tiny_vision("qwen3_vl"), user(IMAGE, "Which?")
    chats = {"chosen": [question, assistant("Cat")], "rejected": [question, assistant("Dog")]}
    rows = [
        {"prompt": "<image>Which?", "chosen": "Cat", "rejected": "Dog", "images": ["cat.png"]},
        chats | {"image": "cat.png"},
        {"prompt": [question], "ranked": ["Cat", "Dog"], "images": [data_url(CAT)]},
    ]
    for kind in ("pair", "ranking", "verdict"):
        groups = load(model, write_rows(tmp_path, *rows), kind)
        expected = [(expected_ids(model, chat, [CAT]), [CAT]) for chat in chats.values()]
        assert [[(each.tokens.tolist(), contents(each)) for each in group] for group in groups] == [expected] * 3

    labelled = [{"prompt": "Which?", "completion": name, "label": True, "image": name} for name in NAMES]
    (cat,), (dog,) = load(model, write_rows(tmp_path, *labelled), "verdict")
    mismatched = _mismatched_sample(cat, dog)
    assert mismatched.tokens.tolist() == expected_ids(model, [question, assistant("dog.png")], [CAT])
    assert mismatched.images == cat.images


def test_a_users_function_gets_pillow_images_as_in_trl(tiny_vision, tmp_path):
    ((prompt,),) = load(tiny_vision(), write_rows(tmp_path, CONVENTIONS["verl"]), "prompt")
    cat, dog = (PIL.Image.open(io.BytesIO(each)).convert("RGB") for each in (CAT, DOG))
    assert with_pillow_images(prompt.chat) == [user(IMAGE | {"image": cat}, IMAGE | {"image": dog}, "Which?")]
    assert with_pillow_images(prompt.row) == CONVENTIONS["verl"] | {"images": [cat, dog]}
    for column in ("from", "role"):
        assert with_pillow_images(prompt.row | {column: "coco"})["images"] == [cat, dog]
    url = with_data_urls(prompt.chat)[0]["content"][1]["image_url"]["url"]
    assert PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB") == dog


@pytest.mark.parametrize(
    ("family", "typed"), [("idefics3", "<image>"), ("gemma3", "<start_of_image><image_soft_token>")]
)
def test_a_typed_image_token_stays_text(tiny_vision, tmp_path, family, typed):
    model, chat = tiny_vision(family), [user(f"Is {typed} a tag?"), assistant(f"{typed} is.")]
    with_image = [user(IMAGE, f"Is {typed} a tag?"), chat[1]]
    path = write_rows(tmp_path, {"messages": with_image, "image": "cat.png"}, {"messages": chat, "images": []})
    (first,), (second,) = load(model, path)
    assert IMAGE_TOKEN not in second.tokens
    assert open_checkpoint(model).tokenizer().decode(second.tokens).count(typed) == 2
    count = expected_ids(model, [user(IMAGE)], [CAT]).count(IMAGE_TOKEN)
    assert (first.tokens == IMAGE_TOKEN).sum() == (
        load(model, path, markers="control")[0][0].tokens == IMAGE_TOKEN
    ).sum()
    assert (first.tokens == IMAGE_TOKEN).sum() == count


def test_truncation_never_cuts_through_an_image(tiny_vision, tmp_path):
    model, path = tiny_vision(), write_rows(tmp_path, LONG_ROW)
    ((whole,),) = load(model, path)
    second = whole.images[1]
    for limit, length, count in [(second.start + 1, second.start, 1), (second.stop, second.stop, 2)]:
        ((sample,),) = load(model, path, limit=limit, overlong="truncate")
        assert (sample.tokens.tolist(), sample.images) == (whole.tokens[:length].tolist(), whole.images[:count])

    # So long a chat is not tokenised to its end.
    many = {"messages": [*LONG_CHAT[:2], user(*[IMAGE] * 2000), assistant("b")], "images": ["cat.png"] * 2001}
    ((sample,),) = load(model, write_rows(tmp_path, many), limit=500, overlong="truncate")
    each = expected_ids(model, [user(IMAGE)], [CAT]).count(IMAGE_TOKEN)
    assert (sample.tokens == IMAGE_TOKEN).sum() == each * len(sample.images) > each


def ask(**fields):
    return {"prompt": "Which?", "completion": "Cat"} | fields


BAD_ROWS = [
    (ask(image="gone.png"), "cannot read the image .*gone.png: there is no such file"),
    (ask(prompt="<image>", image="gone"), "cannot read the image gone: there is no such file"),
    (ask(image="cut.png"), "cannot decode the image .*cut.png"),
    (ask(image="rows.jsonl"), "the image .*rows.jsonl is damaged"),
    (ask(image=data_url(b"nothing")), "the image is damaged"),
    (ask(image=data_url(picture(0, (40, 40)))), "the image has 40 x 40 pixels, which is more than the limit of 1,000"),
    (ask(prompt="<image>", images=NAMES), "the row has 2 images in its column 'images', but its messages have 1 place"),
    (
        ask(prompt=[QUESTION], image="cat.png"),
        "the row has 1 image in its column 'image', but its messages have 2 place",
    ),
    (ask(prompt=[QUESTION]), "the row has 0 images"),
    (ask(image="http://127.0.0.1:1/cat.png"), "the image .* is a URL, which is downloaded only with data.image_urls"),
    (ask(prompt=[user({"type": "video", "video": "a.mp4"})]), "video is not supported"),
    (ask(prompt=[user(IMAGE, {"type": "input_audio"})], image="cat.png"), "audio is not supported"),
    (ask(prompt="<video>Which?", videos=["a.mp4"]), "video is not supported"),
    (ask(prompt="<audio>Which?", audios=["a.wav"]), "audio is not supported"),
    ({"messages": [user("Draw"), assistant([IMAGE])], "image": "cat.png"}, "an assistant's message has an image"),
]


def test_a_bad_row_is_named_by_its_file_and_line(tiny_vision, tmp_path):
    model, good = tiny_vision(), ask(image="cat.png")
    (tmp_path / "cut.png").write_bytes(CAT[:200])
    for row, message in BAD_ROWS:
        with pytest.raises(UserError, match=f"rows.jsonl, line 2: {message}"):
            load(model, write_rows(tmp_path, good, row), max_image_pixels=1000)
    path = write_rows(tmp_path, good, *(row for row, _ in BAD_ROWS))
    for kind in ("answer", "prompt"):
        skipped = load(model, path, kind, max_image_pixels=1000, bad_rows="skip")
        assert (len(skipped), skipped.counts.dropped) == (1, {"unusable": len(BAD_ROWS)})
    with pytest.raises(UserError, match=r"line 1: this model needs at least 4 tokens .*data.max_image_tokens"):
        load(model, path, max_image_tokens=3)
    with pytest.raises(UserError, match="line 1: cannot read the image"):
        load(model, write_rows(tmp_path, {"image": "gone.png"}), "prompt", options={"needs_prompts": False})


def test_a_text_model_refuses_image_parts_and_warns_of_a_column(tiny_vision, tmp_path):
    for row, settings in [(CONVENTIONS["OpenAI"], {}), (ask(photo="cat.png"), {"columns": {"images": "photo"}})]:
        with pytest.raises(
            UserError, match=r"rows\.jsonl, line 1: there is an image, but the model has no vision tower"
        ):
            load_as_text(write_rows(tmp_path, row), **settings)
    plain = load_as_text(write_rows(tmp_path, ask(), ask()))
    path = write_rows(tmp_path, ask(image="python:3.12"), ask(image="cat.png"))
    assert load_as_text(path).fingerprint() == plain.fingerprint()
    (warning,) = load_as_text(path).warnings()
    assert "in 1 row, a column of images" in warning
    assert warning.endswith("rows.jsonl, line 2")

    # The name of a container's image is no picture, and an empty key turns the column off.
    assert [len(sample.images) for (sample,) in load(tiny_vision(), path)] == [0, 1]
    ignored = load(tiny_vision(), path, columns={"images": ""})
    assert not (ignored.has_images or ignored.warnings())
    (warning,) = load(tiny_vision(), write_rows(tmp_path, ask(prompt="<image>", photo="cat.png"))).warnings()
    assert "<image> stays text, because there is no image (data.columns.images" in warning


def test_the_cache_notices_changed_images_and_processor_settings(tiny_vision, tmp_path):
    model, path = shutil.copytree(tiny_vision(), tmp_path / "model"), write_rows(tmp_path / "a", ask(image="cat.png"))
    first = load(model, path)
    assert load(model, path).stores[0].folder == first.stores[0].folder

    (tmp_path / "a" / "cat.png").write_bytes(DOG)
    changed = load(model, path)
    assert contents(changed[0][0]) == [DOG]
    assert changed.fingerprint() != first.fingerprint()
    assert load(model, path).stores[0].folder == changed.stores[0].folder

    (tmp_path / "a" / "cat.png").unlink()
    with pytest.raises(UserError, match="line 1: cannot read the image"):
        load(model, path)

    path = write_rows(tmp_path / "b", ask(image="cat.png"), ask(image="late.png"))
    assert len(load(model, path, bad_rows="skip")) == 1
    (tmp_path / "b" / "late.png").write_bytes(DOG)
    assert len(before := load(model, path, bad_rows="skip")) == 2

    settings = json.loads((model / "processor_config.json").read_text())
    settings["image_processor"]["do_image_splitting"] = False
    (model / "processor_config.json").write_text(json.dumps(settings))
    open_checkpoint.cache_clear()
    assert len(load(model, path, bad_rows="skip")[0][0].tokens) < len(before[0][0].tokens)


def test_a_fingerprint_depends_on_the_images_and_not_on_their_folder(tiny_vision, tmp_path, monkeypatch):
    prints = []
    for name, content in {"a": CAT, "b": CAT, "c": picture(3)}.items():
        write_rows(tmp_path / name, ask(images=["cat.png", data_url(DOG)]))
        (tmp_path / name / "cat.png").write_bytes(content)
        monkeypatch.chdir(tmp_path / name)
        prints.append(load(tiny_vision(), "rows.jsonl", "prompt").fingerprint())
    assert prints[0] == prints[1] != prints[2]


def test_forked_workers_store_each_embedded_image_once(tiny_vision, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "CHUNK_ROWS", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    pictures = [picture(seed % 8) for seed in range(24)]
    dataset = load(tiny_vision(), write_rows(tmp_path, *(ask(image=data_url(each)) for each in pictures)))
    assert [contents(sample) for (sample,) in dataset] == [[each] for each in pictures]
    assert (dataset.stores[0].folder / "images").stat().st_size == sum(map(len, set(pictures)))


@contextmanager
def serving(folder):
    """Serve a folder on loopback, and yield its URL and the list of the paths that have been asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            return time.sleep(1) if self.path == "/slow.png" else super().do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_urls_are_downloaded_once_and_only_if_allowed(tiny_vision, tmp_path, monkeypatch):
    model = tiny_vision()
    with serving(tmp_path) as (url, asked):
        path = write_rows(tmp_path, *[ask(image=f"{url}/cat.png")] * 2)
        with pytest.raises(UserError, match=r"data\.image_urls=true"):
            load(model, path)
        assert not asked
        for _ in range(2):
            assert [contents(sample) for (sample,) in load(model, path, image_urls=True)] == [[CAT]] * 2
        assert asked == ["/cat.png"]

        monkeypatch.setattr(loading, "MAX_DOWNLOAD_BYTES", 100)
        monkeypatch.setattr(loading, "DOWNLOAD_SECONDS", 0.3)
        for name, message in {"gone": "the status is 404", "dog": "more than 100 bytes", "slow": "timed out"}.items():
            with pytest.raises(UserError, match=f"line 1: .*{name}.png.*{message}"):
                load(model, write_rows(tmp_path, ask(image=f"{url}/{name}.png")), image_urls=True)
