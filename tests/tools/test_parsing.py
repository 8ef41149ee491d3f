"""Tool calls that `transformers` renders with published chat templates are read back."""

import json
from functools import cache
from os.path import commonprefix
from typing import Literal

import pytest
from pydantic import BaseModel
from transformers.utils.chat_template_utils import render_jinja_template

from megalign import Completion
from megalign.data.chat import ChatEncoder
from megalign.data.template import call_turn
from megalign.tools.parsing.messages import MessageParser
from tests.models import tiny_tokenizer
from tests.templates import NAMES, template_tokenizer

ARGUMENTS = {
    "zip": "007",
    "word": "true",
    "quoted": '{"a": 1}',
    "text": ' Tromsø 東京 🙂 "a" it\'s \\ (x=1), {y: [2} ``` <b>\n  indented\n',
    "empty": "",
    "count": 3,
    "ratio": -1.5,
    "flag": False,
    "nothing": None,
    "from": [1, "2", ["é"]],
    "max-size": {"content-type": {"name": "ü", "arguments": {}}, "two words": [True, None, {"n": "4"}]},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
CALLS = [("look_up", ARGUMENTS), ("Calendar.week-day", {}), ("look_up", {"count": 12})]
QUESTION = {"role": "user", "content": "Weather?"}
WITHOUT_CALLS = {"cohere2", "gemma", "gemma3", "ibm-granite-granite-3.3-2B-Instruct", "llama3", "olmo3_think"}
WITHOUT_CALLS |= {"mistral", "mistral_v2", "mistral_v3", "phi3_5", "phi4", "phi4_mini", "smollm2"}
WITH_CALLS = sorted({*NAMES, "qwen3", "qwen3_coder", "llama3_1", "gptoss", "deepseekv4_1_flash"} - WITHOUT_CALLS)
NEED_NONE = {"deepseek_r1_distill", "deepseekv3_v3"}
"""The templates that write calls only in a message whose content is None."""
ONE_CALL_A_TURN = {"llama3_1", "llama3_2", "gptoss"}


def schema(name, arguments):
    properties = {
        key: {"type": TYPES.get(type(value), "integer"), "description": key}
        | ({"nullable": True} if value is None else {})
        for key, value in arguments.items()
    }
    for each in properties.values():
        each |= {"additionalProperties": {"type": "string"}} if each["type"] == "object" else {}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


TOOLS = [schema(*call) for call in CALLS[:2]]


@cache
def parser_of(name):
    tokenizer, stops = template_tokenizer(name)
    return MessageParser(ChatEncoder(tokenizer, {}, stops))


def rendered_turn(name, calls, **fields):
    """Return a prompt and the text of a turn with `calls`, as plain `transformers` renders them."""
    tokenizer, stops = template_tokenizer(name)
    turn = (
        call_turn(
            [
                (tool, json.dumps(each) if name.startswith(("deepseek_r1", "deepseekv3")) else each)
                for tool, each in calls
            ]
        )
        | fields
    )
    # Unlike `apply_chat_template`, this function keeps a content of None.
    turn |= {"content": None} if name in NEED_NONE else {}
    options = {"tools": TOOLS, "chat_template": tokenizer.chat_template, **tokenizer.special_tokens_map}
    (prompt,), _ = render_jinja_template([[QUESTION]], add_generation_prompt=True, **options)
    (text,), _ = render_jinja_template([[QUESTION, turn]], **options)
    if name.startswith("Cohere"):
        # This template moves its instructions to the end of the chat.
        return prompt, text.partition("<|CHATBOT_TOKEN|>")[2].partition("<|START_OF_TURN_TOKEN|>")[0]
    # Where a turn without reasoning departs from the generation prompt, it does so at a marker.
    shared = commonprefix([prompt, text])
    shared = shared[: shared.rindex("<")] if shared != prompt and shared.rfind("<") > shared.rfind(">") else shared
    text = text.removeprefix(shared)
    for stop in tokenizer.convert_ids_to_tokens(stops):
        text = text.partition(stop)[0]
    return shared, text


def parse(parser, text, prompt="", tools=TOOLS, finish="stop", **options):
    prompt, tokens = (parser.tokenizer.encode(each, add_special_tokens=False) for each in (prompt, text))
    tokens += parser.stop_tokens[:1] if finish == "stop" else []
    return parser.parse(prompt, Completion(tokens, [0.0] * len(tokens), finish), tools, **options)


def calls_of(parsed):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in parsed.message.get("tool_calls", [])]


def as_json(value):
    """Python's equality would take False for 0, and 3.0 for 3."""
    return json.dumps(value, sort_keys=True)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_rendered_calls_are_read_back_with_their_names_and_typed_arguments(name):
    for calls in [[call] for call in CALLS] + ([] if name in ONE_CALL_A_TURN else [CALLS[:2], CALLS]):
        if len(calls) == 3 and name in NEED_NONE:
            continue  # These templates end the turn after its second call.
        prompt, text = rendered_turn(name, calls)
        parsed = parse(parser_of(name), text, prompt)
        assert as_json(calls_of(parsed)) == as_json(calls)
        assert (parsed.error, parsed.message["content"]) == (None, "")


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_follows_reasoning_and_one_inside_the_reasoning_is_not_made(name):
    prompt, text = rendered_turn(name, CALLS[:1], reasoning_content="Let me see.", thinking="Let me see.")
    if "Let me see." not in text:
        # The template does not write reasoning, but a model may.
        text = f"{'' if prompt.rstrip().endswith('<think>') else '<think>'}Let me see.</think>\n{text}"
    parsed = parse(parser_of(name), text, prompt)
    assert (calls_of(parsed), parsed.message["reasoning_content"]) == (CALLS[:1], "Let me see.")
    if name != "gptoss":
        considered = rendered_turn(name, CALLS[2:])[1].rpartition("</think>")[2]
        assert calls_of(parse(parser_of(name), text.replace("Let me see.", f"Maybe {considered}"), prompt)) == CALLS[:1]


@pytest.mark.parametrize("name", WITH_CALLS)
def test_a_call_that_stops_within_its_arguments_is_reported_and_a_plain_answer_is_not(name):
    prompt, text = rendered_turn(name, CALLS[:1])
    parsed = parse(parser_of(name), text[: text.index("Troms") + 5], prompt)
    assert parsed.error.startswith("Error: the tool call is malformed, because it")
    assert not calls_of(parsed) and parsed.message["content"].endswith("Troms")
    assert parse(parser_of(name), text, prompt, finish="length").message.get("tool_calls") is None
    answer = ' It is f(x) = {"name": "Ann", "age": 3}.\n'
    parsed = parse(parser_of(name), answer)
    assert (parsed.message, parsed.error) == ({"role": "assistant", "content": answer}, None)


@pytest.mark.parametrize("name", sorted({*WITH_CALLS, "lfm2_2_5_v2"} - NEED_NONE))
def test_a_parsed_message_can_be_rendered_again(name):
    prompt, text = rendered_turn(name, [("look_up", {"zip": "007", "count": 3})])
    tokenizer, stops = template_tokenizer(name)
    message = parse(parser_of(name), text, prompt).message
    assert text in ChatEncoder(tokenizer, {}, stops).render([QUESTION, message], TOOLS)


@pytest.mark.parametrize("name", sorted(WITHOUT_CALLS))
def test_a_template_that_writes_no_calls_has_no_format(name):
    parser, turn = parser_of(name), call_turn(CALLS[:1]) | {"content": "Yes."}
    assert "look_up" not in parser.tokenizer.apply_chat_template([QUESTION, turn], tokenize=False)
    assert not parser.reads_calls


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": 1,}}</tool_call>', "JSON is invalid"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call></tool_call>', "JSON is invalid"),
        ("qwen3", '<tool_call>{"arguments": {}}</tool_call>', "does not name a tool"),
        ("qwen3", "<tool_call>7</tool_call>", "does not name a tool"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', "not pairs"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>', "cannot be read"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": "\\ud83d"}}</tool_call>', "cannot be read"),
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 200 + "]" * 200 + "}}", "too deeply"),
        ("qwen3", '{"name": "f", "arguments": {}}</tool_call>', "does not follow the format"),
        ("qwen3_coder", "<tool_call>f</tool_call>", "does not follow the format"),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>1<parameter=b>2</parameter></function>", "be read"),
        ("olmo3_instruct", "<function_calls>f(a=open('x'))</function_calls>", "not pairs"),
        ("olmo3_instruct", "<function_calls>f(a={1, 2})</function_calls>", "not pairs"),
        ("mistral_medium_3_5", '[TOOL_CALLS]{"a": 1}', "does not follow the format"),
    ],
    ids=lambda value: value[:40],
)
def test_a_malformed_call_stays_text_and_the_error_says_why(name, text, reason):
    parsed = parse(parser_of(name), text)
    assert parsed.message == {"role": "assistant", "content": text}
    assert reason in parsed.error


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}', {"a": 1}),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', {"a": 1}),
        ("olmo3_instruct", "<function_calls>f(a='x)', b=True, c=(1, 2))", {"a": "x)", "b": True, "c": [1, 2]}),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": "</think></tool_call>"}}',
            {"a": "</think></tool_call>"},
        ),
        ("qwen3", '<think>Unclosed. <tool_call>{"name": "f"}</tool_call>', {}),
    ],
)
def test_calls_are_read_as_models_also_write_them(name, text, arguments):
    parsed = parse(parser_of(name), text)
    assert (calls_of(parsed), parsed.message["content"]) == ([("f", arguments)], "")


def test_text_beside_calls_is_the_content_and_ids_continue():
    prompt, text = rendered_turn("qwen3", CALLS[1:], content="I will look.")
    message = parse(parser_of("qwen3"), text, prompt, first_id=7).message
    assert message["content"] == "I will look."
    assert [call["id"] for call in message["tool_calls"]] == ["call00007", "call00008"]


class Place(BaseModel):
    city: str


class Search(BaseModel):
    place: Place
    level: Literal[1, 2]
    either: str | int
    maybe: Place | None


def test_a_schema_of_pydantic_gives_types_and_a_quoted_string_stays_one_where_it_may():
    tools = [{"type": "function", "function": {"name": "f", "parameters": Search.model_json_schema()}}]
    arguments = {"place": {"city": "Oslo"}, "level": 2, "maybe": None}
    prompt, text = rendered_turn("qwen3_coder", [("f", arguments)])
    assert calls_of(parse(parser_of("qwen3_coder"), text, prompt, tools)) == [("f", arguments)]
    prompt, text = rendered_turn("llama3_1", [("f", {"level": "2", "either": "007"})])
    assert calls_of(parse(parser_of("llama3_1"), text, prompt, tools)) == [("f", {"level": 2, "either": "007"})]


def own_template(call):
    calls = "{% for call in message.tool_calls or [] %}" + call + "{% endfor %}"
    return tiny_tokenizer("{% for message in messages %}{{ message.content }}" + calls + "\n{% endfor %}")


def test_a_format_of_ones_own_is_read_as_json_or_with_the_tokenizers_response_template():
    parser = MessageParser(ChatEncoder(own_template("<use>{{ call.function | tojson }}</use>"), {}))
    parsed = parse(parser, 'So. <use>{"name": "f", "arguments": {"a": "}"}}</use>')
    assert (calls_of(parsed), parsed.message["content"]) == ([("f", {"a": "}"})], "So.")

    tokenizer = own_template("@{{ call.function.name }} {{ call.function.arguments | tojson }};")
    assert not MessageParser(ChatEncoder(tokenizer, {})).reads_calls
    function = {"function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"@(?P<name>\w+) ", "close": ";", "content": "json", "transform": function}
    tokenizer.response_template = {"start_anchor": "\n", "fields": {"tool_calls": field}}
    assert calls_of(parse(MessageParser(ChatEncoder(tokenizer, {})), '@f {"a": 1};')) == [("f", {"a": 1})]
