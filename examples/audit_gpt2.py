"""Audit each guard switch on a tiny GPT-2. Needs the transformers extra; downloads nothing.

Run: python examples/audit_gpt2.py [-v] [switch ...]
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from compiler_testing import audit_guard_filter, make_npu_guard_filter

SWITCHES = ["disable_dict_version", "disable_optional_type", "disable_hasattr", "disable_runtime_state"]

torch.manual_seed(0)
config = GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config).eval()
prompt = torch.randint(64, (1, 6))


def generate(f):
    """A prefill, then three decode steps."""
    logits, tokens, cache = [], prompt, None
    for _ in range(4):
        output = f(input_ids=tokens, past_key_values=cache, use_cache=True)
        logits.append(output.logits)
        tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
    return logits


def serve(f):
    with torch.no_grad():
        return generate(f)


workloads = {"serve twice": [serve, serve], "serve, then with grad": [serve, generate]}
print(f"{'Switch':23}{'Calls':23}{'Dropped':9}{'Compiles':10}{'Filtered':10}Safe")
for switch in [word for word in sys.argv[1:] if word != "-v"] or SWITCHES:
    for name, calls in workloads.items():
        audit = audit_guard_filter(model, calls, make_npu_guard_filter(**{switch: True}), backend="aot_eager")
        counts = f"{len(audit.dropped):<9}{audit.compiles_unfiltered:<10}{audit.compiles_filtered:<10}"
        print(f"{switch:23}{name:23}{counts}{'yes' if audit.safe else 'no'}")
        if "-v" in sys.argv:
            print(audit, end="\n\n")
