"""Real client libraries each do a task of two turns with a tool, through the gateway.

    pip install '.[clients]' && python benchmarks/clients.py

Each gets only the gateway's address, and has its tracing off. The two members are a mock on 127.0.0.1 with
several providers' habits at once: it rejects `temperature` and `max_tokens`, sends its thinking in parts and
its calls without an index, and wants each call's signature back. A task passes if the tool ran, the second
turn knew the first, and the router's first choice gave every reply.
"""

import asyncio
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path
from typing import Any

import agents
import openai
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel

import votesack

MODEL, INSTRUCTIONS = "gpt-4o", "You mend programs."
TURNS = ["Debug the recursive parser function and explain the failing stack trace.", "yes, continue"]
ANSWERS = ["Line 7 of parse.py calls itself.", "So give line 7 a base case."]
SIGNATURE = {"google": {"thought_signature": "signed-by-large"}}
LIBRARIES = ("openai", "openai-agents", "pydantic-ai-slim", "langchain", "langchain-openai")

opened: list[str] = []
answered: list[dict[str, Any]] = []


def open_file(path: str) -> str:
    """Read a file."""
    opened.append(path)
    return "7: return parse(text)"


class OpenFile(pydantic.BaseModel):
    path: str


class Finding(pydantic.BaseModel):
    finding: str


def reply_to(body: dict[str, Any]) -> dict[str, Any]:
    """The mock's message, or its error."""
    for name in {"temperature", "max_tokens"} & body.keys():
        return {"error": {"message": f"Unsupported parameter: '{name}'.", "param": name}}
    messages = body["messages"]
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    if not all("extra_content" in call for call in calls):
        return {"error": {"message": "Function call is missing a thought_signature in functionCall parts."}}
    answered.append(body)
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Let me look."}]}
    if not any("return parse(text)" in str(message) for message in messages if message["role"] == "tool"):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"path": "parse.py"}'}
        return {"content": [thinking], "tool_calls": [{"function": function, "extra_content": SIGNATURE}]}
    text = ANSWERS[any(ANSWERS[0] in str(message["content"]) for message in messages if "content" in message)]
    text = json.dumps({"finding": text}) if "response_format" in body else text
    return {"content": [thinking, {"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]}


class Mock(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        message = reply_to(body)
        is_stream = body.get("stream") and "error" not in message
        self.send_response(400 if "error" in message else 200)
        self.send_header("content-type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        last = {"model": body["model"], "usage": {"prompt_tokens": 20, "completion_tokens": 5}}
        if not is_stream:
            completion = last | {"choices": [{"message": message, "finish_reason": "stop"}]}
            self.wfile.write(json.dumps(message if "error" in message else completion).encode())
            return
        deltas = [{name: [part]} for name, parts in message.items() for part in parts]
        chunks = [{"choices": [{"delta": {"role": "assistant", **delta}}]} for delta in deltas]
        for chunk in [*chunks, last | {"choices": [{"delta": {}, "finish_reason": "stop"}]}]:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_: Any) -> None:
        pass


def router() -> votesack.Ensemble:
    """It sends work on code to `large`, and small talk, such as the second turn, to `small`."""
    work = itertools.product(
        ["Debug", "Profile", "Rewrite"], ["recursive", "cached"], ["parser", "lexer"], "abcd"
    )
    talk = itertools.product(["yes", "thanks", "hello", "ok"], ["continue", "friend", "please"], "abcdefgh")
    rows = [("{} the {} {} function {} and explain the stack trace.".format(*words), 1, 9) for words in work]
    rows += [("{}, {} {}".format(*words), 9, 8) for words in talk]
    votes = dict(
        zip(["prompt", "small_score", "large_score"], map(list, zip(*rows, strict=True)), strict=True)
    )
    members = {"name": ["small", "large"], "cost": [1, 10]}
    return votesack.select(members, votes=votes, inputs=["prompt"], mean_budget=7, estimate=False).ensemble


@contextmanager
def gateway() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as mock, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        connector = {"kind": "openai", "base_url": f"http://127.0.0.1:{mock.server_port}/v1", "cost": 1}
        members = {name: connector | {"model": name} for name in ("small", "large")}
        files = Path(folder, "ensemble.json"), Path(folder, "models.json")
        router().save(files[0])
        files[1].write_text(json.dumps({"members": members}))
        command = [sys.executable, "-m", "votesack", "serve", *files, "--port", "0", "--workers", "2"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                yield next(filter(None, map(partial(re.search, r"http://\S+"), server.stderr)))[0]
            finally:
                server.terminate()


def sdk_chat(how: str) -> Iterator[str]:
    completions = openai.OpenAI().chat.completions
    fields = {"model": MODEL, "tools": [openai.pydantic_function_tool(OpenFile)], "temperature": 0.2}
    messages: list[Any] = [{"role": "developer", "content": INSTRUCTIONS}]

    def ask() -> Any:
        if how == "stream":
            with completions.stream(messages=messages, max_tokens=300, **fields) as stream:
                return stream.get_final_completion()
        if how == "parse":
            return completions.parse(messages=messages, response_format=Finding, **fields)
        return completions.create(messages=messages, max_tokens=300, **fields)

    for turn in TURNS:
        messages.append({"role": "user", "content": turn})
        while (choice := ask().choices[0]).finish_reason == "tool_calls":
            messages.append(choice.message)
            for call in choice.message.tool_calls:
                result = open_file(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        messages.append(choice.message)
        yield choice.message.parsed.finding if how == "parse" else choice.message.content


def sdk_responses(how: str) -> Iterator[str]:
    responses = openai.OpenAI().responses
    tool = {"type": "function", "name": "open_file", "parameters": OpenFile.model_json_schema()}
    fields = {"model": MODEL, "instructions": INSTRUCTIONS, "tools": [tool], "max_output_tokens": 300}
    items: list[Any] = []

    def ask() -> Any:
        if how == "stream":
            with responses.stream(input=items, **fields) as stream:
                return stream.get_final_response()
        if how == "parse":
            return responses.parse(input=items, text_format=Finding, **fields)
        return responses.create(input=items, **fields)

    for turn in TURNS:
        items.append({"role": "user", "content": turn})
        calls = [None]
        while calls:
            items += (response := ask()).output
            for call in (calls := [item for item in response.output if item.type == "function_call"]):
                result = open_file(**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
        yield response.output_parsed.finding if how == "parse" else response.output_text


def agents_sdk(api: str, how: str) -> Iterator[str]:
    agents.set_default_openai_api("responses" if api == "responses" else "chat_completions")
    agent = agents.Agent("mender", instructions=INSTRUCTIONS, tools=[agents.function_tool(open_file)])

    async def run(items: list[Any]) -> Any:
        if how != "stream":
            return await agents.Runner.run(agent, items)
        result = agents.Runner.run_streamed(agent, items)
        async for _ in result.stream_events():
            pass
        return result

    items: list[Any] = []
    for turn in TURNS:
        result = LOOP.run_until_complete(run([*items, {"role": "user", "content": turn}]))
        items = result.to_input_list()
        yield result.final_output


def pydantic_agent(api: str, how: str) -> Iterator[str]:
    model = (OpenAIResponsesModel if api == "responses" else OpenAIChatModel)(MODEL)
    settings = {"temperature": 0.2, "max_tokens": 300}
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[open_file], model_settings=settings)

    async def run(turn: str, history: list[Any]) -> tuple[str, list[Any]]:
        if how != "stream":
            result = await agent.run(turn, message_history=history)
            return result.output, result.all_messages()
        async with agent.run_stream(turn, message_history=history) as stream:
            return await stream.get_output(), stream.all_messages()

    history: list[Any] = []
    for turn in TURNS:
        answer, history = LOOP.run_until_complete(run(turn, history))
        yield answer


def langchain_agent(api: str, how: str) -> Iterator[str]:
    model = ChatOpenAI(
        model=MODEL, temperature=0.2, use_responses_api=api == "responses", streaming=how == "stream"
    )
    agent = create_agent(model, [open_file], system_prompt=INSTRUCTIONS)
    messages: list[Any] = []
    for turn in TURNS:
        messages = agent.invoke({"messages": [*messages, {"role": "user", "content": turn}]})["messages"]
        yield messages[-1].text


def tasks() -> Iterator[tuple[str, Callable[[], Iterator[str]]]]:
    for how in ("whole", "stream", "parse"):
        yield f"openai | chat | {how}", partial(sdk_chat, how)
        yield f"openai | responses | {how}", partial(sdk_responses, how)
    libraries = {"openai-agents": agents_sdk, "pydantic-ai": pydantic_agent, "langchain": langchain_agent}
    for (name, task), api, how in itertools.product(
        libraries.items(), ("chat", "responses"), ("whole", "stream")
    ):
        yield f"{name} | {api} | {how}", partial(task, api, how)


def fault_of(task: Callable[[], Iterator[str]]) -> str | None:
    opened.clear()
    answered.clear()
    try:
        found = list(task()), opened, [body["model"] for body in answered]
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if found == (ANSWERS, ["parse.py"], ["large"] * 3) else str(found)


def main() -> None:
    print(", ".join(f"{name} {version(name)}" for name in LIBRARIES))
    agents.set_tracing_disabled(True)
    faults = []
    with gateway() as address:
        os.environ.update(OPENAI_BASE_URL=address, OPENAI_API_KEY="unused", LANGSMITH_TRACING="false")
        for title, task in tasks():
            faults.append(fault := fault_of(task))
            signature = "kept" if "signed-by-large" in str(answered[-1:]) else "a stand-in"
            print(f"| {title} | {fault or f'passed; signature: {signature}'} |", flush=True)
    sys.exit(any(faults))


# One for all tasks, since the libraries keep their connections in it.
LOOP = asyncio.new_event_loop()

if __name__ == "__main__":
    main()
