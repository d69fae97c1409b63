"""Prints what transformers makes of chats through template files, as a line of JSON for each.

python tests/python/published_templates.py FILE...
"""

import json
import sys
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

PORT = {"port": {"type": "string", "description": "Where."}}
PARAMETERS = {"type": "object", "properties": PORT, "required": ["port"]}
TOOL = {"name": "tides", "description": "Gives the tide.", "parameters": PARAMETERS}
CALL = {
    "type": "function",
    "id": "abcdefghi",
    "function": {"name": "tides", "arguments": {"port": "Ys"}},
}
QUESTION = {"role": "user", "content": "High tide?"}
CHATS: list[dict[str, Any]] = [
    {"messages": [QUESTION]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            QUESTION,
            {"role": "assistant", "content": "At noon, é."},
            {"role": "user", "content": " And low? "},
        ]
    },
    {
        "messages": [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "name": "tides", "tool_call_id": "abcdefghi", "content": "12"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
]

for file in sys.argv[1:]:
    for chat in CHATS:
        [text], _ = render_jinja_template(
            [chat["messages"]],
            chat.get("tools"),
            chat_template=Path(file).read_text(),
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
            strftime_now=lambda _: "today",
        )
        print(json.dumps([file, chat, text]))
