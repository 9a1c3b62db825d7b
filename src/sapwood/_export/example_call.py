"""For the model card: the code that asks the model as it was asked in training, and gets `sapwood chat`'s reply."""

from sapwood._config.data import Columns
from sapwood._config.schema import Config
from sapwood._data.forms import in_pattern
from sapwood._data.messages import TYPED_MARK
from sapwood._data.template import Template
from sapwood._models.pretrained import PretrainedModel

_QUESTION = "Your text"


def example_call(
    config: Config, base: PretrainedModel, template: Template, columns: Columns, format: str, sees: bool
) -> str:
    """Python, to run in the model's folder. GGUF has its Modelfile instead."""
    if format == "gguf":
        return ""
    question = columns.prompt if TYPED_MARK in (columns.prompt or "") else in_pattern(columns.prompt, _QUESTION)
    is_multimodal = base.text_config is not base.config
    task = "SequenceClassification" if base.labels else "ImageTextToText" if is_multimodal else "CausalLM"
    reader, trust = "AutoProcessor" if sees else "AutoTokenizer", ", trust_remote_code=True" * base.runs_code
    lines = ["from peft import PeftModel"] * (format == "peft")
    lines += [
        f"from transformers import AutoModelFor{task}, {reader}",
        "",
        f'tokenizer = {reader}.from_pretrained("."{trust})',
    ]
    if format == "peft":
        name = base.name if base.revision else "FOLDER OF THE BASE MODEL"
        lines += [
            f"base = AutoModelFor{task}.from_pretrained({name!r}{trust})",
            'model = PeftModel.from_pretrained(base, ".")',
        ]
    else:
        lines.append(f'model = AutoModelFor{task}.from_pretrained("."{trust})')
    if base.labels:
        return "\n".join([*lines, "# `sapwood predict` reads a row as training did, and gives its scores.", ""])
    lines += _inputs(config, template, columns.system, question or _QUESTION, sees)
    lines.append(f"output = model.generate(**inputs, max_new_tokens={config.most_new_tokens}, do_sample=False)")
    lines.append('print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))')
    return "\n".join([*lines, ""])


def _inputs(config: Config, template: Template, system: str | None, question: str, sees: bool) -> list[str]:
    if not template.source:
        return [f'inputs = tokenizer({question!r}, return_tensors="pt")']

    def content(text: str) -> object:
        return [{"type": "text", "text": text}] if sees else text

    asked = content(question)
    if sees:
        before, _, after = question.rpartition(TYPED_MARK)
        parts = [
            {"type": "text", "text": before},
            {"type": "image", "path": "image.png"},
            {"type": "text", "text": after},
        ]
        asked = [part for part in parts if part.get("text") != ""]
    messages = [{"role": "system", "content": content(system)}] if system else []
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return [
        f"messages = {[*messages, {'role': 'user', 'content': asked}]!r}",
        f"options = {options | config.data.template_args!r}",
        "inputs = tokenizer.apply_chat_template(messages, **options)",
    ]
