"""An Ollama Modelfile, whose Go template is worked out from how the chat template renders a few marked chats."""

import json
import re

from sapwood._data.records import Chat
from sapwood._data.template import Template

_SYSTEM, _FIRST, _ANSWER, _SECOND = "marker0x", "marker1x", "marker2x", "marker3x"


def modelfile(file: str, template: Template, system: str | None, stops: list[str]) -> str:
    lines = [f"FROM ./{file}", f'TEMPLATE """{_go_template(template, system)}"""']
    return "\n".join([*lines, *(f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops)]) + "\n"


def _go_template(template: Template, system: str | None) -> str:
    """The run's system prompt is the default. All text stands in Go's quotes, where it can't be read as an action."""
    if template.source is None:
        return "{{ .Prompt }}"
    begin = template.tokenizer.decode(template.tokenizer.begin)  # which Ollama adds itself

    def around(*contents: str | None) -> list[str]:
        roles = zip(("system", "user", "assistant", "user"), contents, strict=False)
        chat = Chat([{"role": role, "content": content} for role, content in roles if content])
        pieces = re.split(r"marker\dx", template.prompt(chat).removeprefix(begin))
        return [f"{{{{ {json.dumps(template.tokenizer.unescape(piece), ensure_ascii=False)} }}}}" for piece in pieces]

    *_, after_user, after_answer, opening = around(None, _FIRST, _ANSWER, _SECOND)
    own = "{{ .System }}".join(around(_SYSTEM, _FIRST)[:-1])
    return (
        f"{{{{ if .System }}}}{own}{{{{ else }}}}{around(system, _FIRST)[0]}{{{{ end }}}}"
        "{{ range $index, $message := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if eq (len (slice $.Messages $index)) 1 }}}}{opening}{{{{ else }}}}{after_user}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}{{{{ end }}}}{{{{ end }}}}'
    )
