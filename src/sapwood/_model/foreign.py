"""Any other causal model, through its transformers class. It is given forests without branches."""

import inspect
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sapwood._errors import Refused, first_line
from sapwood._forest import Forest
from sapwood._kernels.logprobs import Targets
from sapwood._model.base import Base
from sapwood._model.interface import Model, Scored, Staged
from sapwood._model.layers import Projection
from sapwood._model.shape import Layer, Norm, Shape

LACKS = "shared prefixes, the chunked loss, tensor and context parallelism, compilation, FP8, NF4 and LoRA dropout"
_READ_DIRECTLY = ("dt_proj", "gate", "router")  # such layers' owners use the weight without calling them


class _AnyShape(Projection):
    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        dtype = torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        return super().forward(x.reshape(-1, self.inputs).to(dtype)).view(*x.shape[:-1], self.outputs).clone()


def _to_meta(module: nn.Module, name: str, weight: nn.Parameter | None) -> nn.Parameter | None:
    return None if weight is None or weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)


def new_transformers_model(base: Base) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_config(base.config, dtype=torch.float32, trust_remote_code=base.runs_code)
    except (ValueError, ImportError) as error:
        raise Refused(f"transformers can't make a causal model of {base.name}: {first_line(error)[:200]}") from None


class Foreign(Model):
    def __init__(self, base: Base, reason: str) -> None:
        """`reason` is what the decoder lacks."""
        super().__init__()
        # Only the weights go to the meta device: buffers such as RoPE's frequencies are in no file.
        with torch.nn.modules.module.register_module_parameter_registration_hook(_to_meta):  # type: ignore[arg-type]
            inner = new_transformers_model(base).eval()
        self.reason, self._inner, self._modules = reason, (inner,), inner._modules
        self.blocks, self.embeddings = _blocks_of(inner), [inner.get_input_embeddings()]
        for block in self.blocks:
            _adopt_linear_layers(block)
        vocabulary, width = self.embeddings[0].weight.shape
        config, layers = base.config.get_text_config(), (Layer(),) * len(self.blocks)
        heads = getattr(config, "num_attention_heads", 0)
        sizes = vocabulary, width, 4 * width, heads, heads, width // max(heads, 1)
        self.shape = Shape(*sizes, layers, tied=True, norm=Norm(0), init_std=getattr(config, "initializer_range", 0.02))
        self._takes = inspect.signature(inner.forward).parameters
        self.packs = False  # whether sequences go end to end in one row, rather than each in its own

    @property
    def inner(self) -> Any:
        return self._inner[0]

    def stage(self, forest: Forest, dropout_seed: int | None = None) -> Staged:
        whole, put = forest.padded(1), self.put
        line, column = np.cumsum(whole.positions == 0) - 1, whole.positions
        if self.packs:
            line, column = np.zeros_like(line), np.arange(len(whole))
        tokens, positions = np.zeros((2, line.max() + 1, column.max() + 1), np.int64)  # padded after, so unseen
        tokens[line, column], positions[line, column] = whole.tokens, whole.positions
        columns, of_target = np.unique(column[whole.target_nodes], return_inverse=True)
        rows = line[whole.target_nodes] * len(columns) + of_target
        targets = Targets(put(rows), put(whole.target_tokens), put(whole.target_weights))
        return Staged(forest, put(tokens), put(positions), put(columns), targets, put(np.arange(len(rows))))

    def forward(self, staged: Staged, scale: float | None = None) -> Scored:
        options: dict[str, Any] = {"position_ids": staged.positions} if self.packs else {}
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = staged.rows
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            logits = self.inner(input_ids=staged.tokens, use_cache=False, **options).logits
        logits = logits if "logits_to_keep" in options else logits[:, staged.rows]
        rows, tokens, weights = staged.targets
        log_probs = -functional.cross_entropy(logits.flatten(0, 1)[rows].float(), tokens, reduction="none")
        return Scored(log_probs, -(log_probs * weights).sum() * (scale or 1))  # type: ignore[operator]

    @torch.no_grad()
    def keeps_sequences_apart(self) -> bool:
        """Whether a packed sequence scores as it does alone, and is unmoved by the one before it. Refuses a model
        that isn't causal at all. Every rank runs the same passes, which may hold collectives."""
        tokens = np.random.default_rng(0).integers(0, self.shape.vocabulary, (3, 12))

        def scores(packs: bool, *sequences: np.ndarray) -> Tensor:
            self.packs = packs
            forest = Forest.grow([(n, one, np.ones(len(one), bool)) for n, one in enumerate(sequences)], share=False)
            return self(self.stage(forest)).log_probs

        alone, slack = scores(False, tokens[0]), 1e-3 if self.dtype == torch.float32 else 0.3
        if not torch.allclose(scores(False, np.r_[tokens[0, :6], tokens[1, 6:]])[:5], alone[:5], atol=slack):
            raise Refused("This model's tokens see those after them, so it can't be trained as a causal model.")
        if "position_ids" not in self._takes:
            return False
        first, second = (scores(True, before, tokens[0])[-len(alone) :] for before in tokens[1:])
        return torch.equal(first, second) and torch.allclose(first, alone, atol=slack)


def _blocks_of(model: nn.Module) -> list[Any]:
    """The list of layers that holds the most weights."""
    sizes = Counter(
        {one: sum(map(torch.numel, one.parameters())) for one in model.modules() if isinstance(one, nn.ModuleList)}
    )
    return list(sizes.most_common(1)[0][0]) if sizes else []


def _adopt_linear_layers(block: nn.Module) -> None:
    for owner in list(block.modules()):
        for name, layer in list(owner.named_children()):
            transposed = type(layer).__name__ == "Conv1D"
            if name not in _READ_DIRECTLY and (transposed or type(layer).__name__ in ("Linear", "FalconLinear")):
                weight: Any = layer.weight
                inputs, outputs = weight.shape if transposed else reversed(weight.shape)
                adopted = _AnyShape(inputs, outputs, layer.bias is not None, transposed)
                adopted.weight = weight
                setattr(owner, name, adopted)
