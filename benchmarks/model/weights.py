"""Fetches the model, and converts it to a 4-bit GGUF file that llama.cpp runs on one core."""

import json
import re
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the weights' bfloat16)
import numpy
from huggingface_hub import hf_hub_download
from safetensors import safe_open

REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
REVISION = "31b70e2e869a7173562077fd711b654946d38674"


def _fetch(name):
    return Path(hf_hub_download(REPOSITORY, name, revision=REVISION))


def _fetch_json(name):
    return json.loads(_fetch(name).read_bytes())


def system_prompt():
    """The model's chat template ignores tools. Its card gives this template, with `{{ tools }}`, instead."""
    return re.search(r'system_prompt = Template\("""(.*?)"""', _fetch("README.md").read_text("utf-8"), re.S)[
        1
    ]


def convert(path):
    config, unfinished = _fetch_json("config.json"), path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    _add_shape(writer, config)
    _add_tokenizer(writer, config)
    _add_tensors(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(path)


def _add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer, config):
    tokenizer = _fetch_json("tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in special else "NORMAL"] for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_fetch_json("tokenizer_config.json")["chat_template"])


def _add_tensors(writer, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(_fetch("model.safetensors"), "numpy") as tensors:
        for key in tensors.keys():  # noqa: SIM118  (not a dict)
            name = names.get_name(key, try_suffixes=[".weight"])
            tensor = tensors.get_tensor(key).astype(numpy.float32)
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                # Transformers rotates the two halves of a head together, and llama.cpp its neighbouring rows.
                halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            # The embeddings are also the output layer, which suffers most from rounding.
            bits = "F32" if tensor.ndim == 1 else "Q8_0" if name == "token_embd.weight" else "Q4_0"
            kind = gguf.GGMLQuantizationType[bits]
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
