"""Tiny models of real architectures, in training mode, with their inputs."""

import torch
import transformers as hf
from torch import nn

TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False}
BART = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


def tokens():
    return torch.randint(3, 96, (4, 16))


def images(size=16):
    return torch.randn(4, 3, size, size)


def sequences():
    return torch.randn(4, 6, 32)


class Seq2Seq(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, decoder_input_ids=ids[:, :8], use_cache=False)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm, self.head = nn.LSTMCell(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, steps):
        state = None
        for step in steps.unbind(1):
            state = self.cell(step, state)
        return self.head(self.norm(state[0]))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.middle = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.ConvTranspose2d(16, 8, 2, stride=2))
        self.out = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 1))

    def forward(self, x):
        skip = self.stem(x)
        return self.out(torch.cat([skip, self.middle(self.down(skip))], 1))


def conv_net():
    def block(before, after):
        return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(3, 8), *block(8, 8), nn.Flatten(), nn.Linear(128, 10))


def t5():
    config = hf.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    return Seq2Seq(hf.T5ForConditionalGeneration(config))


def mixtral():
    config = hf.MixtralConfig(**DECODER | {"num_hidden_layers": 1}, num_local_experts=4)
    config._experts_implementation = "batched_mm"  # the one that compiles without breaks in every dtype
    return hf.MixtralForCausalLM(config)


def gpt2():
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4, use_cache=False, **ids))


def bart():
    sizes = {f"{half}_{what}": n for half in ("encoder", "decoder") for what, n in BART.items()}
    return Seq2Seq(hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=96, d_model=32, **sizes)))


def swin():
    config = hf.SwinConfig(image_size=16, patch_size=2, embed_dim=16, depths=[2], num_heads=[2], window_size=4)
    return hf.SwinForImageClassification(config)


def convnext():
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], patch_size=2)
    return hf.ConvNextForImageClassification(config)


ARCHITECTURES = {
    "Llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), tokens),
    "BERT": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), tokens),
    "Mixtral": (mixtral, tokens),
    "T5": (t5, tokens),
    "GPT-2": (gpt2, tokens),
    "ViT": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**TEXT, image_size=16, patch_size=4)), images),
    "ConvNet": (conv_net, images),
    "U-Net": (UNet, images),
    "LSTM": (Recurrent, sequences),
    "Encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), sequences),
    "Gemma2": (lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8)), tokens),
    "Swin": (swin, images),
    "ConvNeXt": (convnext, images),
    "GPT-NeoX": (lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**TEXT, use_cache=False)), tokens),
    "BART": (bart, tokens),
    "ResNet": (lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)), lambda: images(32)),
}


def build(name, dtype, seed, device):
    """The model, and the arguments of two calls."""
    make, make_input = ARCHITECTURES[name]
    torch.manual_seed(seed)
    model = make()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at zero, where dropping one is no fault
            parameter.data += 0.02 * torch.randn_like(parameter)
    inputs = [make_input().to(device) for _ in range(2)]
    return model.to(device, dtype), [(x.to(dtype) if x.is_floating_point() else x,) for x in inputs]
