"""The built-in environment behind `rollout.tools`: run the tools that each turn calls, until a turn calls none."""

import asyncio
from collections.abc import Callable
from typing import Any

from megalign.data.chat import EncodedChat
from megalign.data.fields import Message
from megalign.data.location import Row
from megalign.data.prompts import Prompt
from megalign.rollout.episodes.conversation import Conversation
from megalign.rollout.episodes.environment import Environment, StepResult
from megalign.tools.chat import ChatTools
from megalign.tools.toolbox import Toolbox, ToolCall

MAX_CALLS_PER_TURN = 16
"""The maximum number of tool calls that are run for one turn. Later calls are ignored."""


class ToolConversation(Conversation):
    """A conversation that never renders a turn again, but appends the ids of the tools' results.

    The results count against the episode's tokens.
    """

    def __init__(self, prompt: Prompt, chat_tools: ChatTools, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.prompt, self.chat_tools = prompt, chat_tools

    def _build_prompt(
        self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]
    ) -> tuple[EncodedChat, Callable[[list[int]], None]]:
        if not self._branch:
            return EncodedChat(self.prompt.tokens.tolist(), self.prompt.images), lambda _: None
        last, results = self.calls[-1], [message["content"] for message in messages[len(self._chat) :]]
        try:
            if last.call_error:
                observation = self.chat_tools.user_message(last.call_error, self.row)
            else:
                observation = self.chat_tools.observation(_tool_calls(last.reply), results, self.row)
        except ValueError:
            self.end("template")
        if last.completion.tokens[-1] not in self.model.encoder.stop_tokens:
            # The turn has ended at a stop string.
            observation = [self.chat_tools.end_of_turn, *observation]
        return EncodedChat(self._branch.tokens.tolist() + observation, self.prompt.images), lambda _: None

    def _tokens_used(self, prompt: list[int]) -> int:
        return len(prompt) - len(self.prompt.tokens)


class ToolEnvironment(Environment):
    """The environment of one episode with tools. It gives no reward."""

    def __init__(self, toolbox: Toolbox, conversation: ToolConversation) -> None:
        self.toolbox, self.conversation = toolbox, conversation

    async def reset(self, row: Row) -> list[Message]:
        return self.conversation.prompt.chat

    async def step(self, message: Message) -> StepResult:
        if self.conversation.calls[-1].completion.finish == "length":
            self.conversation.end("max_tokens")
        if not (calls := _tool_calls(message)):
            return StepResult(done=True)
        # A tool is not run if the model could not read its result.
        self.conversation.check_turns()
        results = await asyncio.gather(*map(self.toolbox.run_async, calls))
        return StepResult(
            [
                {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": result}
                for call, result in zip(message["tool_calls"], results, strict=False)
            ]
        )


def _tool_calls(message: Message) -> list[ToolCall]:
    functions = [call["function"] for call in message.get("tool_calls", ())[:MAX_CALLS_PER_TURN]]
    return [ToolCall(function["name"], function["arguments"]) for function in functions]
