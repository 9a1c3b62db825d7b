"""Every setting, with its type, default and meaning. A setting enters here only once it is honoured."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sapwood._config.data import Data
from sapwood._config.devices import Machine, Parallel
from sapwood._config.judge import JudgeSettings
from sapwood._config.methods import Distill, Dpo, Grpo, Kto
from sapwood._config.sampling import DEFAULT_MAX_NEW_TOKENS, Eval, Sampling
from sapwood._config.scorers import JUDGE, Function
from sapwood._config.values import (
    Amount,
    Auto,
    Count,
    Duration,
    Fraction,
    Positive,
    Section,
    Share,
    Size,
    StepRange,
    Text,
    Whole,
    listed,
    names,
    step_range,
    with_numbers,
)

# The types of numbers: a `Whole` is an int >= 0, and a `Count` an int > 0. An `Amount` is a float >= 0, and a
# `Positive` a float > 0. A `Share` is in [0, 1], and a `Fraction` in [0, 1).


class Batch(Section):
    """How large a step is, and how it is cut."""

    examples: Count | None = None
    """Examples in an optimizer step, over all devices; 16 by default."""
    tokens: Count | None = None
    """Tokens in a step instead, counted as if nothing were shared."""
    micro_tokens: Count | Auto = "auto"
    """Most tokens in one forward pass. It takes the place of gradient accumulation steps."""
    share_prefixes: bool = True
    """Compute a prefix that examples share only once."""

    @model_validator(mode="before")
    @classmethod
    def _require_one_size(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        sizes = [key for key in ("examples", "tokens") if given.get(key) is not None]
        if len(sizes) == 2:
            raise ValueError("takes examples or tokens, not both: set one of them to null")
        return given if sizes else given | {"examples": 16}


class Optimizer(Section):
    """How the weights are updated."""

    name: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    """`muon` takes the blocks' matrices, with the first beta as its momentum, and AdamW the rest.
    `adamw8bit` keeps Adam's moments in eight bits, which changes the result a little."""
    lr: Amount | Auto = "auto"
    """The peak learning rate. `auto` goes by the method, the width of the model, and whether there is an adapter."""
    weight_decay: Amount = 0.0
    """Skips norms and biases."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """Decay rates of Adam's two moments."""
    eps: Positive = 1e-8
    """Added to Adam's denominator."""
    clip: Positive | None = 1.0
    """The largest gradient norm; `null` turns clipping off."""
    dtype: Literal["fp32", "bf16"] = "fp32"
    """Of trainable weights and optimizer state. `bf16` uses stochastic rounding, and changes the result a little."""


class Schedule(Section):
    """How the learning rate changes over the run."""

    name: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """The shape after the warm-up; `wsd` holds the peak and then falls in a line."""
    warmup: Whole | Fraction = 0.05
    """A step count when whole, else a fraction of the run."""
    decay: Whole | Fraction | None = None
    """The length of `wsd`'s fall, in the same form; 0.2 by default."""
    floor: Share = 0.0
    """The last learning rate, as a fraction of the peak."""

    @model_validator(mode="after")
    def _check_all_used(self) -> Self:
        if self.decay is not None and self.name != "wsd":
            raise ValueError("takes decay only with name: wsd")
        if self.floor and self.name == "constant":
            raise ValueError("takes no floor with name: constant")
        return self


class Lora(Section):
    """Adapters on a frozen model."""

    rank: Count = 16
    """The adapters' rank, PEFT's `r`."""
    alpha: Positive | Auto = "auto"
    """Adapters are scaled by alpha / rank. `auto`: twice the rank."""
    dropout: Fraction = 0.0
    """Dropout on the adapters' input."""
    targets: Annotated[tuple[Text, ...], Field(min_length=1)] = ("all",)
    """PEFT's module names; `all` is every linear layer but the head."""
    quantize: Literal["none", "nf4"] = "none"
    """`nf4` keeps the frozen projections in four bits (QLoRA), which changes the result."""
    dora: bool = False
    """Also trains each output's magnitude (DoRA)."""
    rslora: bool = False
    """Scales by alpha over the root of the rank (rank-stabilised LoRA)."""

    @model_validator(mode="after")
    def _check_dora(self) -> Self:
        if self.dora and (self.dropout or self.quantize != "none"):
            raise ValueError("takes dora only without dropout and quantize")
        return self

    @field_validator("targets", mode="before")
    @classmethod
    def _split_targets(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        return given.replace("all-linear", "all").replace(",", " ").split()

    @property
    def effective_alpha(self) -> float:
        """The value of `alpha`, with `auto` resolved."""
        return 2 * self.rank if self.alpha == "auto" else self.alpha

    @property
    def scale(self) -> float:
        """The factor by which an adapter's output is multiplied."""
        divisor = self.rank**0.5 if self.rslora else self.rank
        return self.effective_alpha / divisor


class Vision(Section):
    """For a model that sees images."""

    train: Literal["none", "projector", "all"] = "none"
    """What trains besides the language model, in full and even under LoRA: the projector, or the tower too."""
    processor: Annotated[dict[str, Any], BeforeValidator(with_numbers)] = {}
    """Changes to the image processor's settings, such as its `size`. They are exported."""
    cache_size: Size | Literal["none"] = "10GiB"
    """The most disk that frozen towers' features take in `data.cache`, for all runs together. `none` uses no disk."""


class Memory(Section):
    """Ways to fit, none of which changes the result."""

    recompute: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation (gradient) checkpointing. `selective` keeps the results of attention and matmuls."""
    offload: Literal["auto", "none", "optimizer", "activations", "all"] = "auto"
    """What waits in the machine's memory instead of the device's."""
    mlp_chunk: Count | Literal["auto", "none"] = "auto"
    """Most tokens that go through the MLP at once."""
    limit: Size | Literal["auto", "none"] = "auto"
    """What a device may use, such as `14GiB`. `none` lets a run start that the plan says doesn't fit."""


class Checkpoint(Section):
    """When checkpoints are saved, and which are kept."""

    every: Count | Duration = "15m"
    """A duration or a step count. A run also saves when it ends or is asked to stop."""
    keep: Count = 2
    """How many of the newest are kept."""
    keep_every: Count | None = None
    """Steps between milestones, which are kept for good."""
    mirror: Text | None = None
    """A place such as `s3://bucket/run` that checkpoints are copied to, and that an empty `output` resumes from."""


class Export(Section):
    """What a finished run leaves."""

    merge: bool = True
    """`false` leaves `model/` out of a LoRA run."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The dtype of `model/`. `auto`: the base model's, or fp32 if that would round away over a tenth of the update."""


class Wandb(Section):
    """Where in Weights & Biases the metrics go."""

    project: Text = "sapwood"
    """The key comes from `wandb login` or `WANDB_API_KEY`."""
    name: Text | None = None
    """The run's name; its folder's by default."""
    entity: Text | None = None
    """The user or team."""
    offline: bool = False
    """Write to `wandb/` in the run folder, and open no connection."""


class Mlflow(Section):
    """Where in MLflow the metrics go."""

    uri: Text | None = None
    """A server, `sqlite:///FILE` or a folder; `MLFLOW_TRACKING_URI` by default."""
    experiment: Text = "sapwood"
    """It is made if it doesn't exist."""
    name: Text | None = None
    """The run's name; its folder's by default."""

    @model_validator(mode="after")
    def _check_no_secret(self) -> Self:
        if re.search(r"//[^/]*@|\?", self.uri or ""):
            raise ValueError("has a uri with a login or query, which would be saved. Put it in MLFLOW_TRACKING_URI")
        return self


def _tracker(key: str) -> BeforeValidator:
    """Returns a validator for a tracker's short forms: `true` is its defaults, `false` is off, and text sets `key`."""

    def expand(given: Any) -> Any:
        if given is True:
            return {}
        if given is False:
            return None
        if isinstance(given, str):
            return {key: given}
        return given

    return BeforeValidator(expand)


class Log(Section):
    """Where metrics go, and what is profiled."""

    every: Count = 1
    """Steps between entries in `metrics.jsonl`."""
    tensorboard: bool = True
    """Also write them to `tensorboard/` in the run folder."""
    wandb: Annotated[Wandb | None, _tracker("project")] = None
    """Also send them to Weights & Biases: `true`, a project, or the settings below."""
    mlflow: Annotated[Mlflow | None, _tracker("uri")] = None
    """Also send them to MLflow: `true`, a server, or the settings below."""
    samples: Whole | Literal["all"] = 1
    """Groups of each step that go to `samples.jsonl`, in a run that samples."""
    profile: StepRange | None = None
    """Steps to trace, such as `10-12`."""
    quiet: bool = Field(default=False, exclude=True)
    """Print only warnings and errors. It isn't stored with the run."""


class Config(Section):
    """Every setting, checked. Its keys are public, and keep working in later releases."""

    model: Text
    """A hub name, a folder, a PEFT adapter or an earlier run; with `init: random`, also a family such as `llama`."""
    revision: Text | None = None
    """A hub model's branch, tag or commit. A run keeps the commit that it started from."""
    overrides: Annotated[dict[str, Any], BeforeValidator(with_numbers)] = Field({}, alias="model_config")
    """Changes to fields of config.json, such as the sizes, RoPE or length. They are exported."""
    trust_remote_code: bool = False
    """Lets a model run the code that comes with it, in place of any class that transformers has for it."""
    tokenizer: Text | None = None
    """The model's by default; a hub name, a folder or a SentencePiece file."""
    new_tokens: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Tokens to add. Their rows train even under LoRA."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` needs only a config."""
    output: Text | None = None
    """The run folder."""
    resume_from: Text | None = None
    """Another run's checkpoint, to branch from with its optimizer and data position."""
    seed: Whole = 0
    """Decides the data order, new weights, dropout and samples."""
    data: Data = Data()
    epochs: Positive = 1
    """Passes over the data."""
    steps: Count | None = None
    """The run's length in steps; wins over `epochs`."""
    skip_steps: Annotated[tuple[StepRange, ...], BeforeValidator(listed)] = ()
    """Steps whose examples are passed over, such as `120-130`, or a list of such ranges."""
    batch: Batch = Batch()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    lora: Lora | None = None
    """Absent or `null`: all weights train."""
    qat: Literal["q4_0", "int4"] | None = None
    """Trains through the rounding of `export --quantize q4_0` or `int4`, so the export holds the evaluated weights."""
    vision: Vision = Vision()
    objective: Text = "auto"
    """`sft` is next-token cross-entropy, and `dpo` preference tuning. `auto` goes by rows and settings."""
    loss: Function | None = None
    """A function from an example's target log-probs and columns to its loss and weight, in place of cross-entropy."""
    callbacks: Annotated[tuple[Function, ...], BeforeValidator(names)] = ()
    """Functions to call after each step, evaluation and save. One that returns `True` ends the run there."""
    dpo: Dpo = Dpo()
    kto: Kto = Kto()
    judge: JudgeSettings = JudgeSettings()
    grpo: Grpo | None = None
    """If it is there, rows are prompts, and `batch.examples` counts those."""
    distill: Distill | None = None
    head: Literal["reward", "classify"] | None = None
    """A reward model, on preference pairs; or a classifier, whose text is `data.prompt` and label `data.response`."""
    retain: Amount = 0.0
    """The weight of the KL from the base on model-written general chats, which limits forgetting. Try 0.5."""
    load_balance: Amount | Auto = "auto"
    """The weight of the experts' balancing term, or the rate of their bias. `auto`: 0, unless from random weights."""
    mtp: bool = True
    """Trains the checkpoint's multi-token prediction layer beside the model, if it has one, and drafts with it."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """`auto`: an accelerator if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8", "fp8_rowwise"] = "auto"
    """The dtype of activations and matmuls. `auto` never picks `fp8`, which changes the result."""
    attention: Literal["auto", "flash", "tiled"] = "auto"
    """`flash` is PyTorch's fused GPU kernels; `tiled` runs anywhere."""
    compile: bool | Auto = "auto"
    """Whether `torch.compile` takes each block and the loss. `auto`: on a recent GPU, for 50 steps or more, or FP8."""
    memory: Memory = Memory()
    parallel: Parallel = Parallel()
    machine: Machine = Machine()
    checkpoint: Checkpoint = Checkpoint()
    sampling: Sampling = Sampling()
    eval: Eval = Eval()
    export: Export = Export()
    log: Log = Log()

    @model_validator(mode="before")
    @classmethod
    def _fill_in_defaults(cls, given: Any) -> Any:
        """Gives an empty section its defaults, and makes a random model that has only sizes a Llama."""
        sections = {name for name, field in cls.model_fields.items() if isinstance(field.default, Section)}
        given = {key: value for key, value in given.items() if value is not None or key not in sections}
        if given.get("init") == "random" and "model" not in given and isinstance(given.get("model_config"), dict):
            return given | {"model": given["model_config"].get("model_type", "llama")}
        return given

    @field_validator("grpo")
    @classmethod
    def _find_reward_model_named_judge(cls, grpo: Grpo | None, info: ValidationInfo) -> Grpo | None:
        """Takes the reward `judge` for a reward model's folder, if there is one of that name and no judge is set."""
        if not grpo or info.data.get("judge") != JudgeSettings() or not os.path.isdir(JUDGE):
            return grpo
        rewards = [{f"./{JUDGE}": reward[JUDGE]} if JUDGE in reward else reward for reward in grpo.rewards]
        return grpo.model_copy(update={"rewards": tuple(rewards)})

    @property
    def uses_judge(self) -> bool:
        """Whether the judge is a scorer or a reward."""
        return self.eval.uses_judge or bool(self.grpo and self.grpo.uses_judge)

    @property
    def base_quantization(self) -> str:
        """`lora.quantize`, or "none" for a run without an adapter."""
        return self.lora.quantize if self.lora else "none"

    @property
    def weight_quantization(self) -> str:
        """`qat` or `lora.quantize`, or "none" for a run with neither."""
        return self.qat or self.base_quantization

    @property
    def is_quantized(self) -> bool:
        """Whether the frozen weights under the adapters are quantized (QLoRA)."""
        return self.base_quantization != "none"

    @property
    def samples_to_train(self) -> bool:
        """Whether the run's rows are prompts, and its batches are the model's own replies to them."""
        return self.grpo is not None or bool(self.distill and self.distill.on_policy)

    @property
    def replays_experts(self) -> bool:
        """Whether training sends each token to the experts that sampling chose for it."""
        return bool(self.grpo and self.grpo.replay_experts)

    @property
    def training_temperature(self) -> float:
        """The temperature at which training samples replies, with `auto` resolved."""
        return 1.0 if self.sampling.temperature == "auto" else self.sampling.temperature

    @property
    def training_max_new_tokens(self) -> int:
        """The limit on a reply's tokens where there is no expected reply to go by."""
        if self.sampling.max_new_tokens != "auto":
            return self.sampling.max_new_tokens
        if self.eval.max_new_tokens != "auto":
            return self.eval.max_new_tokens
        return DEFAULT_MAX_NEW_TOKENS

    @property
    def code(self) -> dict[str, list[str]]:
        """The names of the user's own functions, by the setting that names them."""
        code = {"eval.metrics": self.eval.code, "callbacks": list(self.callbacks)}
        if self.grpo:
            code["grpo.rewards"] = self.grpo.code
            code["grpo.tools"] = list(self.grpo.tools)
            code["grpo.environment"] = [self.grpo.environment] if self.grpo.environment else []
            code["grpo.agent"] = [self.grpo.agent] if self.grpo.agent else []
        if self.loss:
            code["loss"] = [self.loss]
        if self.data.transform:
            code["data.transform"] = [self.data.transform]
        return code

    def skips(self, step: int) -> bool:
        """Returns whether `skip_steps` includes a step."""
        return any(step in step_range(text) for text in self.skip_steps)

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        if not self.export.merge and not self.lora:
            raise ValueError("has export.merge=false without lora, which would leave no result")
        methods = [name for name in ("grpo", "distill", "head", "loss") if getattr(self, name)]
        if len(methods) > 1:
            raise ValueError(f"has both {methods[0]} and {methods[1]}, and a run takes one")
        if self.vision.train != "none" and not self.export.merge:
            raise ValueError("has export.merge=false with vision.train, whose weights only the whole model gives back")
        if self.head and not self.export.merge:
            raise ValueError("has export.merge=false with a head, whose labels only the whole model keeps")
        if self.uses_judge and not (self.judge.model and self.judge.rubric):
            raise ValueError("scores by judge, which needs both judge.model and judge.rubric")
        if self.eval.patience and not (self.eval.every and self.data.eval):
            raise ValueError("has eval.patience, which needs eval.every and data.eval")
        if self.optimizer.dtype == "bf16" and self.precision in ("fp32", "fp16"):
            raise ValueError(f"has optimizer.dtype=bf16, which needs precision=bf16, not {self.precision}")
        if self.optimizer.name == "muon" and self.optimizer.dtype != "fp32":
            raise ValueError("has optimizer.name=muon, which keeps its state in fp32 only")
        if self.lora and self.lora.dora and self.precision.startswith("fp8"):
            raise ValueError("has lora.dora, which needs the weights that fp8 would replace")
        if self.is_quantized and self.precision.startswith("fp8"):
            raise ValueError("has lora.quantize and fp8, two formats for the same weights: choose one")
        return self

    @model_validator(mode="after")
    def _check_qat(self) -> Self:
        if not self.qat:
            return self
        if self.is_quantized:
            raise ValueError("has qat and lora.quantize, two formats for the same weights: choose one")
        if self.precision.startswith("fp8") or self.precision == "fp16":
            raise ValueError(f"has qat, whose weights precision={self.precision} would round again: use bf16 or fp32")
        if self.lora and (self.lora.dropout or self.lora.dora):
            setting = "lora.dropout" if self.lora.dropout else "lora.dora"
            raise ValueError(f"has qat and {setting}, and qat rounds only a plain adapter's merged weight: choose one")
        return self
