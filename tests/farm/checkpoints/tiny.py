"""Tiny checkpoints of many architectures, with random weights. Needs the extra `export`."""

import json

import torch
import transformers
from safetensors.torch import save_file

STACK = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
TEXT = STACK | {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PICTURE = STACK | {"image_size": 32, "patch_size": 8}
SOUND = STACK | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
T5 = {"vocab_size": 300, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
BOTH = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
BOTH |= {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256}

SETTINGS = {
    "BertForSequenceClassification": TEXT,
    "BertModel": TEXT,
    "RobertaForMaskedLM": TEXT,
    "DebertaV2ForQuestionAnswering": TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "ModernBertForTokenClassification": TEXT | {"cls_token_id": 1, "sep_token_id": 2},
    "T5EncoderModel": T5,
    "T5ForConditionalGeneration": T5,
    "BartForSequenceClassification": BOTH | {"vocab_size": 300},
    "GPT2LMHeadModel": TEXT,
    "CLIPModel": {"text_config": TEXT, "vision_config": PICTURE},
    "Dinov2Model": PICTURE,
    "SwinForImageClassification": {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "image_size": 56},
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "HubertForCTC": SOUND,
    "ASTForAudioClassification": STACK | {"max_length": 64, "num_mel_bins": 32},
    "WhisperForAudioClassification": BOTH,
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": DECODER,
    "Gemma3ForCausalLM": DECODER
    | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "Lfm2ForCausalLM": DECODER | {"layer_types": ["conv", "full_attention"]},
}


def new_model(architecture):
    """As in any new model, its biases are all 0 and its gains all 1."""
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    return kind(kind.config_class(**SETTINGS[architecture])).eval()


def trained(model):
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def add_sentence_modules(folder, pooling, dense=None):
    """`dense` is a `torch.nn.Linear`."""
    modules = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Dense": "Dense"} if dense else {})
    modules["3_Normalize"] = "Normalize"
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules.items()
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    if dense:
        (folder / "2_Dense").mkdir()
        sizes = {"in_features": dense.in_features, "out_features": dense.out_features, "bias": True}
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        (folder / "2_Dense/config.json").write_text(json.dumps(sizes | activation))
        tensors = {f"linear.{name}": each for name, each in dense.state_dict().items()}
        save_file(tensors, folder / "2_Dense/model.safetensors")
