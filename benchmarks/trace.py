"""Where a step's time went, from a trace that `watch.profile` wrote on the CPU."""

import gzip
import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm")
MARKS = {"TreeAttention": "attention", "scaled_dot_product": "attention", "TargetLogprobs": "rest of the head"}
MARKS |= {"Optimizer.step": "Adam"}
COLUMNS = ("products", "GFLOP/s in them", "attention", "rest of the head", "Adam", "other operators", "Python")


def operators(path: Path) -> Iterator[tuple[list[dict], float]]:
    """Of the busiest thread: each one after those that called it, and the seconds that it spent in no other."""
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    events = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
    ((thread, _),) = Counter(event["tid"] for event in events).most_common(1)
    events = sorted((event for event in events if event["tid"] == thread), key=lambda each: (each["ts"], -each["dur"]))
    start, stop = events[0]["ts"], max(event["ts"] + event["dur"] for event in events)
    stack = [{"name": "", "ts": start, "dur": stop - start, "own": stop - start}]
    for event in [*events, {"ts": math.inf, "dur": 0}]:
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            yield list(stack), stack.pop()["own"] / 1e6
        if stack:
            stack[-1]["own"] -= event["dur"]
            stack.append(event | {"own": event["dur"]})


def summary(path: Path) -> list[str]:
    """A cell for each of `COLUMNS`. A product's time includes any copy that it makes of its operands."""
    seconds, flops = Counter(), 0
    for stack, own in operators(path):
        names = " ".join(event["name"] for event in stack)
        products = [event for event in stack if event["name"] in PRODUCTS]
        if products and products[0] is stack[-1]:
            left, right = [shape for shape in stack[-1]["args"]["Input Dims"] if shape][-2:]
            flops += 2 * math.prod(left) * right[-1]
        kinds = [kind for mark, kind in MARKS.items() if mark in names]
        seconds["products" if products else kinds[0] if kinds else COLUMNS[-2 if stack[1:] else -1]] += own
    cells = {column: f"{seconds[column] / seconds.total():.0%}" for column in COLUMNS}
    return list((cells | {COLUMNS[1]: f"{flops / seconds['products'] / 1e9:.0f}"}).values())
