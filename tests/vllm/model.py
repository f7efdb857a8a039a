"""A model's folder with no weights: a tokenizer of bytes and markers, and a template that lists the tools."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|im_end|>"
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]  # ordinary tokens, as Qwen's are
SPECIAL_MARKERS = ["[TOOL_CALLS]", "[ARGS]"]  # as Mistral's are
TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('The user must begin.') }}{% endif %}"
    "{% for tool in tools or [] %}tool: {{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "assistant: "
)


def write_model(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(MARKERS)
    tokenizer.add_special_tokens([END, *SPECIAL_MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 8192,
        "vocab_size": tokenizer.get_vocab_size(),
        "eos_token_id": tokenizer.token_to_id(END),
    }
    (folder / "config.json").write_text(json.dumps(config))
