"""Defines the content of `run.json`, in which a run records what it is and how far it has come."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.prepare import HeldOutBy

FORMAT = 2
UNKNOWN = "unknown"  # a value in an identity that wasn't recorded, and so matches any other

Identity = dict[str, Any]  # by dotted key, the settings and the fingerprints that decide a run's result


@dataclass(frozen=True)
class RunRules:
    """How a run reads its data and builds its model. A run and its branches keep the rules that it began with."""

    held_out_by: HeldOutBy = "content"
    is_literal: bool = False  # every file, every row and every mark in a row is taken as it stands
    must_tie: bool = False  # the head and the embedding are one table if config.json says so, whatever the files hold
    keeps_class: bool = False  # the model is its transformers class, even if the tuned decoder has its family
    is_plain_transformers: bool = False  # that class has adapters on its linear layers alone, and on all of them
    leaves_mtp: bool = False  # a multi-token prediction layer in the base's files is exported as it came


@dataclass(frozen=True)
class BuiltOn:
    """The earlier run whose result is this run's base model."""

    model: str  # as the config names it
    step: int | None  # of the earlier run, whose weights were its result
    kept: str  # the name of the folder in which this run keeps links to those weights


@dataclass(frozen=True)
class CodeChange:
    """A reward, tool or loss whose source changed in the middle of a run."""

    function: str
    from_step: int


class RunRecord(BaseModel):
    """The content of `run.json` in the current format. `migrations.read_record` opens any stored format as this."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[2] = 2
    identity: Identity
    rules: RunRules = RunRules()
    tracker_id: str | None = None
    revisions: dict[str, str] = {}  # the commit of each hub model, by name
    built_on: BuiltOn | None = None

    steps: int
    unbroken_steps: int  # the steps that the same settings take from step 0, which differ for a branch on other data
    data: dict[str, Any]  # the counts that `sapwood data` gives
    plan: dict[str, Any]  # the summary that `sapwood plan` gives
    rows_evaluated: str | None = None  # a digest of the evaluation rows, if it is known
    why_data_may_differ: str | None = None  # a cause to name if the same files now give other tokens

    # These let a run be exported and reported without its data, and without running its code.
    chat_format: ChatFormat = ChatFormat()
    has_images: bool = False
    labels: tuple[str, ...] = ()  # of a scoring head
    tools: str | None = None  # the definitions of `grpo.tools`, as JSON

    code: dict[str, str] = {}  # a digest of the source of each reward, tool and loss
    code_changes: tuple[CodeChange, ...] = ()
    milestones: tuple[tuple[int, int], ...] = ()  # each earlier `checkpoint.keep_every`, and its last step
    reference_seconds: float = 0.0  # how long it took to score the pairs with the reference model

    saved: int = 0  # the step of the newest checkpoint
    finished: bool = False
    result_step: int | None = None  # the step whose weights are the result
    lost_patience: int | None = None  # the `eval.patience` that stopped the run early
    stopped_by_callback: bool = False
