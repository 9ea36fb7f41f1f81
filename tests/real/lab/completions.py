"""A scripted OpenAI Chat Completions endpoint."""

import json
import uuid

from tests.real.lab.bench import sse


def chat_completion(bench, request, tool, arguments):
    """Answer with a call of the tool if `bench.shell` asks for one, and then with text.

    `bench.shell` may also be another tool's name and arguments. Requests for a title or a summary carry no tools.
    """
    in_turn = bool(request.get("tools"))
    message, stop = {"role": "assistant", "content": f"re: {bench.prompt}"}, "stop"
    if in_turn and bench.shell and bench.last_turn is None:
        tool, arguments = (tool, arguments) if isinstance(bench.shell, str) else bench.shell
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
        message, stop = {"role": "assistant", "tool_calls": [call]}, "tool_calls"
    if in_turn:
        bench.last_turn = request["messages"]
    choice = {"index": 0, "delta" if request.get("stream") else "message": message, "finish_reason": stop}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    answer = {"id": uuid.uuid4().hex, "created": 0, "model": request["model"], "choices": [choice], "usage": usage}
    if not request.get("stream"):
        return "application/json", json.dumps(answer | {"object": "chat.completion"})
    content_type, frames = sse([answer | {"object": "chat.completion.chunk"}])
    return content_type, frames + "data: [DONE]\n\n"
