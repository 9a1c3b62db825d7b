"""Turns the `data` settings into tokenized, checked datasets. Every command gets its data this way.

Each source is made of parts, such as files, and each part is tokenized into a store, which is cached on disk.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Literal

from sapwood import _files
from sapwood._config.data import Data, Source
from sapwood._console import count, progress, say, warn
from sapwood._data.batching.sampler import MixtureSampler
from sapwood._data.batching.shares import Phase
from sapwood._data.chat.chat_format import ChatFormat
from sapwood._data.chat.template import Template
from sapwood._data.read import forms
from sapwood._data.read.shard import Packing
from sapwood._data.read.sources import Part, Purpose, parts_of
from sapwood._data.read.transform import Transform
from sapwood._data.records import BadRow
from sapwood._data.store.dataset import TokenDataset, hold_out
from sapwood._data.store.encode import Rules
from sapwood._data.store.findings import shared_format
from sapwood._data.store.tasks import Task, labels_among
from sapwood._data.store.token_store import Recipe, Store, open_store, remove_abandoned_drafts
from sapwood._data.stream.choice import give_up_streaming, obstacle_in, shards_to_stream
from sapwood._data.stream.sampled_corpus import SampledCorpus
from sapwood._data.stream.stream import Stream
from sapwood._errors import Refused
from sapwood._hashing import digest

_TEXT_WINDOW = 2048
_CAUSES_SHOWN = 8
_ROWS_SHOWN = 3
_NAMES_SHOWN = 12

# What decides the side of a held-out fraction that an example falls on: what is read of its row, the whole row, or
# its tokens.
HeldOutBy = Literal["content", "row", "tokens"]
_INDEX_FIELDS = {"content": "content_key", "row": "row_digest", "tokens": "digest"}


@dataclass(frozen=True)
class Datasets:
    """A run's training sources and evaluation sets, tokenized and checked."""

    train: list[tuple[Source, TokenDataset]]
    evals: dict[str, TokenDataset]
    shuffle: bool
    task: Task = field(default_factory=Task)
    used_later: Collection[str] = ()  # the columns that give no tokens, and that sampling reads
    stream: Stream | None = None  # if the run streams, in which case `train` has only a sample of each source

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the order of the training examples, except the seed."""
        weights = [source.weight for source, _ in self.train if source.weight]
        listing = [self.stream.fingerprint] if self.stream else []
        return digest([dataset.fingerprint for dataset in self.whole], weights, self.shuffle, *listing)

    @property
    def scales(self) -> list[float]:
        """How many times as large as its dataset in `train` each source is, which is an estimate if it is streamed."""
        if self.stream:
            return [source.scale for source in self.stream.sources]
        return [1] * len(self.train)

    @property
    def chat_format(self) -> ChatFormat:
        """The chat format, such as the system prompt, that the training rows have in common."""
        return shared_format([store.findings for _, dataset in self.train for store in dataset.stores])

    @property
    def has_images(self) -> bool:
        """Whether any example, for training or evaluation, has an image."""
        return any(dataset.images.examples for dataset in (*self.whole, *self.evals.values()))

    @cached_property
    def whole(self) -> list[TokenDataset]:
        """The training sources as the sampler takes them: apart when they have weights, else as one."""
        datasets = [dataset for _, dataset in self.train]
        first_source, _ = self.train[0]
        if first_source.weight:
            return datasets
        stores = [store for dataset in datasets for store in dataset.stores]
        return [replace(datasets[0], stores=stores)]

    @property
    def weight_changes(self) -> list[float]:
        """The fractions of the run at which some source's weight changes, in order."""
        return sorted({fraction for source, _ in self.train for fraction in source.weight_changes})

    def sampler(self, seed: int, change_times: Sequence[int] = ()) -> MixtureSampler:
        """Returns the sampler that mixes the training sources by their weights.

        `change_times` has the tokens that come before each of the first `weight_changes`. Any others never happen.
        """
        datasets = self.whole
        phases = []
        for start, fraction in zip([0, *change_times], [0, *self.weight_changes], strict=False):
            phases.append(Phase(start, [source.weight_at(fraction) for source, _ in self.train[: len(datasets)]]))
        return MixtureSampler(datasets, phases, seed if self.shuffle else None)


def rules_for(data: Data, context: int, vocabulary: int) -> Rules:
    """Returns the rules for making examples, for a model with this context length and size of vocabulary."""
    if data.max_length == "auto":
        return Rules(context, min(context, _TEXT_WINDOW), vocabulary, data.train_on, data.long_rows)
    return Rules(data.max_length, data.max_length, vocabulary, data.train_on, data.long_rows)


def prepare(
    data: Data,
    template: Template,
    rules: Rules,
    task: Task,
    *,
    held_out_by: HeldOutBy,
    is_literal: bool,
    asked_as: ChatFormat | None = None,
    eval_only: bool = False,
    quiet: bool = False,
    used_later: Collection[str] = (),
    why_no_stream: str | None = None,
) -> Datasets:
    """Tokenizes and checks a config's data.

    Evaluation sets get the chat format that the model is trained with: `asked_as`, or else the one that all the
    training rows share. With `is_literal`, every file, every row and every mark in a row is taken as it stands.
    The columns in `used_later` aren't reported as unused. With `eval_only`, rows that are too long are left out.
    `why_no_stream` says why the run needs all of its rows before it starts, if it does.
    """
    packing = Packing(template.tokenizer.end, next(iter(template.tokenizer.begin), None), rules.window)

    def find_parts(
        sources: Sequence[Source], purpose: Purpose, is_repeat: bool = False
    ) -> list[tuple[Source, list[Part]]]:
        return [(source, parts_of(source, purpose, data, is_literal, packing, is_repeat)) for source in sources]

    def tokenize(source: Source, parts: list[Part], data: Data, template: Template) -> list[Store]:
        parts = _apply_transform(parts, source, data, quiet)
        return _open_stores(source, parts, data, template, rules, task, is_literal)

    train_sources = data.train or ()
    if eval_only and isinstance(data.eval, dict):
        train_sources = ()
    eval_sources = data.eval if isinstance(data.eval, dict) else {}

    # Every file is found before any is tokenized, which may take hours.
    eval_parts = {name: find_parts(sources, "eval") for name, sources in eval_sources.items()}

    def stored_train_parts(is_repeat: bool = False) -> list[tuple[Source, list[Part]]]:
        evaluated = [part for _, parts in chain.from_iterable(eval_parts.values()) for part in parts]
        return [
            (source, parts if is_literal else _without_evaluated(parts, evaluated, quiet or is_repeat))
            for source, parts in find_parts(train_sources, "train", is_repeat)
        ]

    shards = shards_to_stream(data, why_no_stream, is_literal) if train_sources else None
    sampled = SampledCorpus(data, shards, task, packing) if shards else None
    train_parts = list(zip(train_sources, sampled.parts_by_source, strict=True)) if sampled else stored_train_parts()

    remove_abandoned_drafts(_files.cache_folder(data.cache))
    train_stores = [tokenize(source, parts, data, template) for source, parts in train_parts]
    if sampled and (obstacle := obstacle_in(list(chain.from_iterable(train_stores)))):
        give_up_streaming(data, obstacle)
        sampled = None
        train_stores = [tokenize(source, parts, data, template) for source, parts in stored_train_parts(is_repeat=True)]
    all_train_stores = list(chain.from_iterable(train_stores))

    asked_as = asked_as or shared_format([store.findings for store in all_train_stores])
    eval_data = data.model_copy(update={"system": data.system or asked_as.system})
    eval_template = template.with_arguments(asked_as.template_args)
    eval_stores: dict[str, list[Store]] = {}
    for name, sources_with_parts in eval_parts.items():
        eval_stores[name] = []
        for source, parts in sources_with_parts:
            eval_stores[name] += tokenize(source, parts, eval_data, eval_template)

    if not quiet:
        distinct_stores = {store.folder: store for store in chain(all_train_stores, *eval_stores.values())}
        stores = list(distinct_stores.values())
        has_only_long_rows = all(store.findings.too_long == store.findings.bad.total() for store in stores)
        _report_findings(stores, data.bad_rows == "skip" or (eval_only and has_only_long_rows), rules, used_later)

    train_sets = [TokenDataset(stores, data.shuffle) for stores in train_stores]
    eval_sets = {name: TokenDataset(stores) for name, stores in eval_stores.items()}
    if isinstance(data.eval, float):  # a fraction of the training data
        index_field = _INDEX_FIELDS[held_out_by]
        fraction = data.eval
        if sampled:
            index_field = "content_key"
            fraction = sampled.share_held_out(data.eval, train_stores)
        kept, held_out = hold_out(all_train_stores, fraction, index_field)
        train_sets = [replace(dataset, digests=kept, by=index_field) for dataset in train_sets]
        eval_sets = {"eval": TokenDataset(all_train_stores, digests=held_out, by=index_field)}

    train = list(zip(train_sources, train_sets, strict=True))
    for source, dataset in train:
        _refuse_if_empty(source.path, dataset, data)
    for name, dataset in eval_sets.items():
        _refuse_if_empty(f"The evaluation set {name}", dataset, data)
    stream = None
    if sampled:
        stream = sampled.stream(train_sets, eval_sets["eval"] if isinstance(data.eval, float) else None)
    return Datasets(train, eval_sets, data.shuffle, task, used_later, stream)


def _refuse_if_empty(name: str, dataset: TokenDataset, data: Data) -> None:
    if not len(dataset):
        after = " once data.eval is held out" if isinstance(data.eval, float) else ""
        raise Refused(f"{name} has no examples{after}.")


def _without_evaluated(parts: list[Part], evaluated: list[Part], is_quiet: bool) -> list[Part]:
    """Returns a training source's files without those that are evaluated.

    A source that has no other file is taken at its word, and keeps them.
    """
    identities = {digest(part.identity) for part in evaluated}
    kept = [part for part in parts if digest(part.identity) not in identities]
    if not kept:
        return parts
    if len(kept) < len(parts) and not is_quiet:
        example = next(part.name for part in parts if digest(part.identity) in identities)
        say(f"Left out of data.train: {count(len(parts) - len(kept), 'file')} in data.eval, such as {example}.")
    return kept


def _apply_transform(parts: list[Part], source: Source, data: Data, is_quiet: bool) -> list[Part]:
    """Returns the parts with `data.transform`, the user's function, applied to their rows, if it is set."""
    if not data.transform:
        return parts
    return [Transform(data.transform).apply_to_part(part, source.limit, is_quiet) for part in parts]


def labels_in(data: Data, max_labels: int, is_literal: bool) -> tuple[str, ...]:
    """Returns the labels of the training rows, for a classifier. A bad row is reported later, with all the others."""
    causes = Counter[str]()

    def answers() -> Iterator[str]:
        for source in data.train or ():
            columns = data.columns_of(source)
            if not columns.response:
                raise Refused("head=classify needs data.prompt and data.response: the text's column, and the label's.")
            is_header = partial(forms.is_header, columns=columns)
            parts = parts_of(source, "train", data, is_literal, is_repeat=True)
            parts = _apply_transform(parts, source, data, is_quiet=True)
            rows = (row for part in parts for _, row in part.read(is_header, lambda _: None))
            for row in islice(rows, source.limit):
                try:
                    yield forms.answer_of(row, columns)
                except BadRow as bad:
                    causes[bad.cause] += 1

    labels = labels_among(answers(), max_labels)
    if not 1 < len(labels) <= max_labels:
        cause = f" Its rows: {causes.most_common(1)[0][0]}." if causes else ""
        how_many = "more" if len(labels) > 1 else len(labels)
        raise Refused(f"head=classify takes 2 to {max_labels:,} labels, and data.response has {how_many}.{cause}")
    return labels


def _open_stores(
    source: Source, parts: list[Part], data: Data, template: Template, rules: Rules, task: Task, is_literal: bool
) -> list[Store]:
    """Returns a store for each of a source's parts, up to its limit of rows. Those not in the cache are tokenized."""
    columns = data.columns_of(source)
    if columns.prompt and not columns.response and task.kind != "prompts":
        raise Refused("data needs both prompt and response, or neither.")
    if columns.image and not template.images:
        raise Refused("data.image names a column of images, and this model takes only text.")
    cache = _files.cache_folder(data.cache)
    ignored = tuple(sorted(name.strip().casefold() for name in data.ignore))

    stores = []
    rows_left = source.limit  # None if there is no limit
    size_done = 0
    with progress(f"Tokenizing {source.path}", sum(part.size for part in parts)) as update:

        def advance(within_part: int) -> None:
            update(size_done + within_part)

        for part in parts:
            if rows_left == 0:
                break
            try:
                recipe = Recipe(part, template, columns, rules, rows_left, ignored, task, is_literal)
                store = open_store(cache, recipe, advance)
            except OSError as error:
                raise Refused(f"Can't store tokens in {cache}: {error.strerror}. Choose another data.cache.") from None
            stores.append(store)
            if rows_left:
                rows_left -= store.findings.rows
            size_done += part.size
    return stores


def _report_findings(stores: Sequence[Store], skip_bad_rows: bool, rules: Rules, used_later: Collection[str]) -> None:
    """Tells the user of bad rows, truncated rows, notes and unused fields. Bad rows are refused unless skipped."""
    if stores_with_bad_rows := [store for store in stores if store.findings.bad]:
        listing = _list_bad_rows(stores_with_bad_rows)
        if not any(store.examples for store in stores):
            raise Refused(listing)
        if not skip_bad_rows:
            raise Refused(f"{listing}\nFix them, or leave them out with data.bad_rows=skip.")
        warn(f"{listing}\nThey are left out.")
    if truncated := sum(store.findings.truncated for store in stores):
        warn(f"{count(truncated, 'row')} lost their end to data.max_length={rules.max_length}.")
    packed = [store for store in stores if store.findings.unmarked]
    if packed and all(store.findings.unmarked == store.findings.rows for store in stores if store.findings.rows):
        warn(
            f"no document in {packed[0].file} ends with the tokenizer's end token, so none are kept apart. "
            "Check the tokenizer with `sapwood data --show 3`."
        )
    notes = sum((store.findings.notes for store in stores), Counter[str]())
    for note, rows in notes.items():
        say(f"In {count(rows, 'chat')}, {note}.")
    if unused := list(unused_fields(stores, used_later)):
        more = f" and {len(unused) - _NAMES_SHOWN:,} more" if len(unused) > _NAMES_SHOWN else ""
        say(f"Not used: {', '.join(unused[:_NAMES_SHOWN])}{more}.")


def unused_fields(stores: Sequence[Store], used_later: Collection[str]) -> dict[str, int]:
    """Returns the columns and keys that nothing read, with how many rows have each."""
    unused = sum((store.findings.unused for store in stores), Counter[str]())
    return {name: rows for name, rows in unused.items() if name not in used_later}


def _list_bad_rows(stores: Sequence[Store]) -> str:
    """Returns the message that lists the commonest causes of bad rows, each with the first few places that have it."""
    causes = sum((store.findings.bad for store in stores), Counter[str]())
    subject = f"{len(stores)} files have" if len(stores) > 1 else f"{stores[0].file} has"
    at_least = "at least " if any(store.findings.is_hopeless for store in stores) else ""
    lines = [f"{subject} {at_least}{count(causes.total(), 'row')} that can't be trained on:"]
    for cause, rows in causes.most_common(_CAUSES_SHOWN):
        places = _places_of(cause, stores)[:_ROWS_SHOWN]
        more = f" and {rows - len(places):,} more" if rows > len(places) else ""
        lines += [f"  {cause}", f"    {'; '.join(places)}{more}"]
    if len(causes) > _CAUSES_SHOWN:
        lines.append(f"  and {count(len(causes) - _CAUSES_SHOWN, 'other cause')}")
    return "\n".join(lines)


def _places_of(cause: str, stores: Sequence[Store]) -> list[str]:
    """Returns where the first rows that are bad for this cause are, with their file if there are several."""
    places = []
    for store in stores:
        file = f"{store.file}, " if len(stores) > 1 else ""
        for line, detail in store.findings.first_bad.get(cause, ()):
            remark = f" ({detail})" if detail else ""
            places.append(f"{file}line {line}{remark}")
    return places
