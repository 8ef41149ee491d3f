"""Environments and agents of a user's own. What each one does depends on its row."""

import asyncio
import base64
import io
import json
import os
import re
import subprocess
import time
from pathlib import Path

import PIL.Image

from megalign import Environment, StepResult


def user(text):
    return {"role": "user", "content": text}


def wait_for_files(folder, count):
    """Wait until the folder has `count` files. Hundreds of threads may wait, so each lists it only once."""
    if len(list(Path(folder).iterdir())) >= count:
        Path(f"{folder}.full").touch()
    while not Path(f"{folder}.full").exists():
        time.sleep(0.2 + count / 500)


class Counting(Environment):
    """Says the row's name and the turn's number, and pays the length of each answer."""

    def reset(self, row):
        self.row, self.turn = row, 0
        if "pids" in row:
            with Path(row["pids"]).open("a") as file:
                print(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=file)
        return [user(f"{row['name']} 0")]

    def step(self, message):
        self.turn += 1
        if "meet" in self.row and self.turn == 1:
            Path(self.row["meet"], self.row["name"]).touch()
            wait_for_files(self.row["meet"], self.row["count"])
        if "fault" in self.row:
            return FAULTS[self.row["fault"]]()
        text = self.row.get("says", f"{self.row['name']} {self.turn}")
        return StepResult([user(text)], len(message["content"]), done=self.turn == self.row.get("turns", 3))

    def close(self):
        if "closed" in self.row:
            Path(self.row["closed"], self.row["name"]).touch()
        if "releases" in self.row:
            Path(f"{self.row['releases']}.full").touch()


class AsyncCounting(Counting):
    async def reset(self, row):
        return super().reset(row)

    async def step(self, message):
        await asyncio.sleep(600 if self.turn == self.row.get("sleeps_at") else 0)
        return super().step(message)


FAULTS = {
    "raise": lambda: {}["door"],
    "exit": lambda: exit(3),
    "hang": lambda: time.sleep(600),
    "crash": lambda: os._exit(1),
    # This never lets go of the interpreter's lock, so it stops all the threads of its process.
    "freeze": lambda: re.match("(a+)+b", "a" * 99),
    "tuple": lambda: ("Higher", 0, False),
    "text": lambda: StepResult("Higher"),
    "role": lambda: StepResult([{"role": "oracle", "content": "Higher"}]),
    "nan": lambda: StepResult(reward=float("nan")),
}


class Doubling(Environment):
    """Offers a tool, and is done once the model has called it."""

    tools = [{"type": "function", "function": {"name": "double", "parameters": {"type": "object", "properties": {}}}}]

    def reset(self, row):
        return [user("Q")]

    def step(self, message):
        return StepResult(reward=2 * message["tool_calls"][0]["function"]["arguments"]["number"], done=True)


class NeedsArguments(Counting):
    def __init__(self, size):
        self.size = size


def post(base_url, api_key, messages):
    """Call the model without the `openai` client, which takes a second to import."""
    from urllib.request import Request, urlopen

    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    body = json.dumps({"model": "policy", "messages": messages}).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]


def counting_agent(base_url, api_key, row):
    """Does as `Counting` does."""
    environment, reward, done = Counting(), 0, False
    chat = environment.reset(row)
    while not done:
        chat.append(post(base_url, api_key, chat))
        if not isinstance(result := environment.step(chat[-1]), StepResult):
            return result
        chat, reward, done = chat + result.messages, reward + result.reward, result.done
    return reward


def catching_agent(base_url, api_key, row):
    """Returns what the row says once a call has been refused."""
    try:
        return counting_agent(base_url, api_key, row)
    except OSError:
        return row["returns"]


async def appends(ask, chat):
    for turn in range(3):
        chat = [*chat, await ask(chat), user(f"More {turn}")]


async def strips_reasoning(ask, chat):
    """Takes the first half of an answer for its reasoning."""
    for turn in range(3):
        answer = await ask(chat)
        chat = [*chat, answer | {"content": answer["content"][len(answer["content"]) // 2 :]}, user(f"More {turn}")]


async def summarises(ask, chat):
    history = [*chat, await ask(chat), user("Sum up")]
    summary = await ask(history)
    history = [user(f"{chat[0]['content']} So far: {summary['content']}")]
    await ask([*history, await ask(history), user("Finish")])


async def forks(ask, chat):
    history = [*chat, await ask(chat)]
    left, right = [*history, user("Left")], [*history, user("Right")]
    first, _, _ = await asyncio.gather(ask(left), ask(left), ask(right))
    await ask([*left, first, user("Finish")])


async def rewriting_agent(base_url, api_key, row):
    """Treats its history in the way that the row names, and logs the chats that it has sent."""
    from openai import AsyncOpenAI

    calls = []
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(chat):
            response = await client.chat.completions.create(model="policy", messages=chat)
            calls.append((chat, response.choices[0].message.content or ""))
            return {"role": "assistant", "content": calls[-1][1]}

        await globals()[row["history"]](ask, [user(row["task"])])
    reward = sum(ord(letter) % 7 for _, answer in calls for letter in answer) / 10
    with Path(row["log"]).open("a") as file:
        print(json.dumps({"reward": reward, "chats": [chat for chat, _ in calls]}), file=file)
    return reward


def screenshot(turn):
    return PIL.Image.new("RGB", (16 + 8 * turn, 16), (60 * turn, 90, 200))


def as_png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(as_png(picture)).decode()}"


class Screen(Environment):
    """Opens with the row's prompt, and then shows a screenshot in each of the forms that the row lists."""

    def reset(self, row):
        self.row, self.turn = row, 0
        return row["prompt"] if isinstance(row.get("prompt"), list) else [user(row.get("prompt", "Begin"))]

    def step(self, message):
        self.turn += 1
        if self.turn > len(self.row["forms"]):
            return StepResult(reward=len(message["content"]), done=True)
        image = getattr(self, self.row["forms"][self.turn - 1])(screenshot(self.turn))
        return StepResult([user([{"type": "image", "image": image}, {"type": "text", "text": "Next?"}])])

    pillow, encoded, url = map(staticmethod, (lambda picture: picture, as_png, data_url))

    def path(self, picture):
        picture.save(self.row["file"])
        return self.row["file"]

    def own(self, picture):
        return self.row["image"]

    def edited(self, picture):
        self.row["image"].putpixel((0, 0), (1, 2, 3))
        return self.row["image"]

    def damaged(self, picture):
        return as_png(picture)[:60]


def looking_agent(base_url, api_key, row):
    """Asks about the row's image, and then about a screenshot in its place."""
    import openai

    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        for url in (row["image"], data_url(screenshot(1).resize((24, 16)))):
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Which?"}]
            client.chat.completions.create(model="policy", messages=[user(content)])
    return 1
