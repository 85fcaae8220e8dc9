"""A short chat template for each syntax of thoughts and calls, so that the tests need no published ones."""

_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
_EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"


def _chatml(call, prompt_end=""):
    return (
        _TOOLS
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
        + "{{ m.content }}"
        + _EACH_CALL
        + "{{ '\n' if m.content or not loop.first }}<tool_call>\n"
        + call
        + "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n"
        + prompt_end
        + "{% endif %}"
    )


TEMPLATES = {
    "hermes": _chatml(
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}',
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    "xml": _chatml(
        "<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
        "{% endfor %}</function>",
        "{% if enable_thinking %}<think>\n{% endif %}",
    ),
    "llama": _TOOLS
    + "{% for m in messages %}<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}"
    + "<|end_header_id|>\n\n{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    + "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}"
    + "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}",
    "mistral": _TOOLS
    + "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    + "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}: {{ m.content }}[/TOOL_RESULTS]"
    + "{% else %}{{ m.content }}"
    + _EACH_CALL
    + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(f, id=call.id) | tojson }}{{ ']' if loop.last }}"
    + "{% endfor %}</s>{% endif %}{% endfor %}",
    "deepseek": _TOOLS
    + "{% for m in messages %}{% if m.role != 'assistant' %}<｜User｜>{{ m.content }}"
    + "{% else %}<｜Assistant｜>{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
    + "{{ m.content or '' }}"
    + _EACH_CALL
    + "{{ '<｜tool▁calls▁begin｜>' if loop.first else '\n' }}"
    + "<｜tool▁call▁begin｜>{{ call.type }}<｜tool▁sep｜>"
    + "{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>"
    + "{{ '<｜tool▁calls▁end｜>' if loop.last }}{% endfor %}<｜end▁of▁sentence｜>{% endif %}{% endfor %}"
    + "{{ '<｜Assistant｜>' if add_generation_prompt }}",
    "gemma": "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    + "{% for k in v | sort %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    + "{% elif v is iterable %}[{% for i in v %}{{ show(i) }}{{ ',' if not loop.last }}{% endfor %}]"
    + "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    + _TOOLS
    + "{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    + "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}{{ m.content }}"
    + _EACH_CALL
    + "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>{% endfor %}"
    + "{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endfor %}"
    + "{{ '<|turn>model\n' if add_generation_prompt }}",
    "harmony": _TOOLS
    + "{% for m in messages %}<|start|>{{ m.role }}"
    + "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    + "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
    + "{{ f.arguments | tojson }}<|call|>"
    + "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>"
    + "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    + "{{ '<|start|>assistant' if add_generation_prompt }}",
}
