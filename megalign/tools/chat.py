"""Render what follows a policy's tool calls, in the format of its chat template."""

from functools import cached_property

from megalign.data.chat import ChatEncoder
from megalign.data.fields import Message
from megalign.data.location import Row
from megalign.data.template import MARK, QUESTION, call_turn, tool_replies
from megalign.errors import UserError
from megalign.tools.parsing.messages import MessageParser
from megalign.tools.toolbox import ToolCall


class ChatTools:
    """The source of the ids that are appended to a turn which calls tools. A marker in a result is encoded as text."""

    def __init__(self, chats: ChatEncoder) -> None:
        self.chats = chats
        self.stops = [str(chats.tokenizer.decode([stop])) for stop in chats.stop_tokens]

    def check(self) -> None:
        """Raise `UserError` unless the chat template writes calls that can be parsed, and can render their results."""
        try:
            if not MessageParser(self.chats).reads_calls:
                raise ValueError("it writes no calls that can be read back")
            self.observation([ToolCall("probe", {"city": "Oslo"})], ["?"])
        except ValueError as error:
            raise UserError(f"rollout.tools needs a chat template with tool calls, such as Qwen's: {error}") from error

    def observation(self, calls: list[ToolCall], results: list[str], row: Row | None = None) -> list[int]:
        """Return the ids that the template writes after the calls' stop token, through the next generation prompt.

        `row` is the prompt's row, which may hold template variables. Raise `ValueError` if the template refuses the
        calls, as Llama 3's does for two calls in one turn.
        """
        turn = call_turn([(self.chats.marker_tokenizer.escape(call.name.replace(MARK, "")), "{}") for call in calls])
        return self._after_turn(turn, tool_replies(turn, results), row)

    def user_message(self, text: str, row: Row | None = None) -> list[int]:
        """Return the ids that add a user's message after a turn. Such a message reports a malformed tool call."""
        return self._after_turn({"role": "assistant", "content": "."}, [{"role": "user", "content": text}], row)

    @cached_property
    def end_of_turn(self) -> int:
        """The stop token that the template writes after a turn of calls."""
        turn = call_turn([("probe", "{}")])
        text = self.chats.render([QUESTION, turn, *tool_replies(turn, [MARK])], None)
        before = text.partition(MARK)[0]
        return max(zip(map(before.rfind, self.stops), self.chats.stop_tokens, strict=True))[1]

    def _after_turn(self, turn: Message, replies: list[Message], row: Row | None) -> list[int]:
        chats, tokenizer = self.chats.for_row(row or {}), self.chats.marker_tokenizer

        def render(contents: list[str]) -> str:
            following = [reply | {"content": content} for reply, content in zip(replies, contents, strict=True)]
            return chats.render([QUESTION, turn, *following], None, generation_prompt=True)

        before, marker, _ = render([MARK] * len(replies)).partition(MARK)
        stops = [(before.rindex(stop), stop) for stop in self.stops if stop in before]
        if not marker or not stops:
            raise ValueError("it does not write a stop token followed by the tool's result")
        # The stop token is tokenised too, because a tokenizer may treat the start of a text differently.
        start, stop = max(stops)
        ids, offsets = tokenizer.encode(render(tokenizer.escape([reply["content"] for reply in replies]))[start:])
        return [token for token, (first, _) in zip(ids, offsets, strict=True) if first >= len(stop)]
