"""Whether the default tolerances fail Inductor on architectures that they were not tuned on.

Run: python -m benchmarks.calibration.held_out [ARCHITECTURE ...]
"""

import sys

import torch
import transformers as hf

from compiler_testing import ParityError, assert_matches_eager

from .architectures import images, tokens

TEXT = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    halves = {f"{half}_{what}": n for half in ("encoder", "decoder") for what, n in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    lengths = {"max_source_positions": 16, "max_target_positions": 16}
    config = hf.WhisperConfig(vocab_size=96, num_mel_bins=8, d_model=32, use_cache=False, **halves, **ids, **lengths)
    return hf.WhisperForConditionalGeneration(config)


def deberta():
    positions = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "max_position_embeddings": 32}
    return hf.DebertaV2ForMaskedLM(hf.DebertaV2Config(**TEXT, num_hidden_layers=2, **positions))


def segformer():
    blocks = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    blocks |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    config = hf.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=16, num_labels=5, **blocks)
    return hf.SegformerForSemanticSegmentation(config)


def wav2vec2():
    convolutions = {"conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 4)}
    convolutions |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(**TEXT, num_hidden_layers=1, layerdrop=0.0, mask_time_prob=0.0, **convolutions)
    return hf.Wav2Vec2ForCTC(config)


def bloom():
    return hf.BloomForCausalLM(hf.BloomConfig(vocab_size=96, hidden_size=32, n_layer=2, n_head=4, use_cache=False))


def mobilenet():
    return hf.MobileNetV2ForImageClassification(
        hf.MobileNetV2Config(depth_multiplier=0.25, image_size=32, num_labels=10)
    )


def speech():
    return {"input_features": torch.randn(4, 8, 32), "decoder_input_ids": torch.randint(3, 96, (4, 8))}


HELD_OUT = {
    "Whisper": (whisper, speech),
    "DeBERTa-v2": (deberta, lambda: {"input_ids": tokens()}),
    "Segformer": (segformer, lambda: {"pixel_values": images(32)}),
    "Wav2Vec2": (wav2vec2, lambda: {"input_values": torch.randn(4, 256)}),
    "Bloom": (bloom, lambda: dict.fromkeys(("input_ids", "labels"), tokens())),
    "MobileNetV2": (mobilenet, lambda: {"pixel_values": images(32)}),
}


def verdict(name, dtype, seed):
    make, make_inputs = HELD_OUT[name]
    torch.manual_seed(seed)
    model = make().to(dtype)
    first, second = (
        {key: x.to(dtype) if x.is_floating_point() else x for key, x in make_inputs().items()} for _ in range(2)
    )
    try:
        assert_matches_eager(model, (), first, also=[second])
    except ParityError as error:
        return str(error)
    return "passed"


if __name__ == "__main__":
    for name in sys.argv[1:] or HELD_OUT:
        for dtype in (torch.float32, torch.bfloat16):
            for seed in range(3):
                print(name, dtype, seed, verdict(name, dtype, seed), flush=True)
