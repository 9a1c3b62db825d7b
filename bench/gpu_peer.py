"""The peer of `make bench-gpu`: transformers and PEFT, with each block compiled, on batches without padding."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch.nn.attention.varlen import varlen_attn

from bench.gpu_cases import Case, Row, rows_for
from bench.shapes import SHAPES

LEARNING_RATE = 1e-5
MICROBATCH_TOKENS = 4096
# A model cut down to this compiles the same blocks, in little memory.
FOR_COMPILING = {"num_hidden_layers": 2, "vocab_size": 1024}
# PyTorch 2.11 has no such option, and takes grouped keys and values as they are.
GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in varlen_attn.__kwdefaults__ else {}


def random_model(shape: str, device: str, dtype: torch.dtype, **sizes: int) -> torch.nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**SHAPES[shape] | sizes, max_position_embeddings=8192, use_cache=False)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def microbatches(rows: list[Row]) -> list[list[Row]]:
    """Cuts a step's rows into runs of at most `MICROBATCH_TOKENS`."""
    batches: list[list[Row]] = []
    room = 0
    for row in rows:
        if len(row.input_ids) > room:
            batches.append([])
            room = MICROBATCH_TOKENS
        batches[-1].append(row)
        room -= len(row.input_ids)
    return batches


def on_device(values: list, device: str, dtype: torch.dtype = torch.int64) -> torch.Tensor:
    """Copies the values without waiting for the device."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def stacked(rows: list[Row], device: str) -> dict:
    """Returns the model's arguments for rows of one length, which need no mask and so get SDPA's fastest kernel."""
    return {key: on_device([getattr(row, key) for row in rows], device) for key in Row._fields}


def flattened(rows: list[Row], device: str) -> dict:
    """Returns the model's arguments for rows that stand end to end, as with TRL's `padding_free`."""
    lengths = [len(row.input_ids) for row in rows]
    columns = {
        "input_ids": [token for row in rows for token in row.input_ids],
        "labels": [label for row in rows for label in row.labels],
        "position_ids": [position for length in lengths for position in range(length)],
    }
    arguments = {key: on_device([values], device) for key, values in columns.items()}
    bounds = on_device([0, *accumulate(lengths)], device, torch.int32)
    return arguments | {"cu_seq_lens_q": bounds, "max_length_q": max(lengths)}


def varlen_attention(module, q, k, v, mask, *, scaling, cu_seq_lens_q, max_length_q, **_) -> tuple[torch.Tensor, None]:
    """Does what transformers' `flash_attention_2` does with flattened rows, on the copy of that kernel in PyTorch."""
    q, k, v = (tensor[0].transpose(0, 1).to(v.dtype) for tensor in (q, k, v))
    sequences = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return varlen_attn(q, k, v, *sequences, scale=scaling, window_size=(-1, 0), **GROUPED_HEADS)[None], None


def peer_steps(case: Case, device: str, steps: int, **sizes: int) -> Iterator[None]:
    """Trains, and yields after each optimizer step. `sizes` replace those of the case's model."""
    from peft import LoraConfig, get_peft_model
    from transformers import AttentionInterface

    model = random_model(case.shape, device, torch.bfloat16 if case.lora else torch.float32, **sizes)
    collate = stacked if case.length else flattened
    if device != "cpu":
        if collate is flattened:
            AttentionInterface.register("varlen", varlen_attention)
            model.set_attn_implementation("varlen")
        for block in model.model.layers:
            block.compile()
    if case.lora:
        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, fused=True)
    for step in range(steps):
        for rows in microbatches(rows_for(case, step, model.config.vocab_size)):
            with torch.autocast(device, torch.bfloat16):
                loss = model(**collate(rows, device)).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield
