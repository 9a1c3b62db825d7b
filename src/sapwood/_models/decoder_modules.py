"""Builds the tuned decoder's modules, or those of one pipeline stage, under the names of its transformers class.

The "trunk" is the module that holds the embeddings, the blocks and the final norm.
"""

from dataclasses import replace

from torch import nn

from sapwood._models.nn.blocks import Block
from sapwood._models.nn.factory import ModuleFactory, NamedModule
from sapwood._models.nn.layers import Embedding, OutputHead, TrainedRows
from sapwood._models.nn.mtp import MTPBlock
from sapwood._models.nn.ngrams import NGramTable
from sapwood._models.nn.per_layer import PerLayerEmbeddings
from sapwood._models.nn.score_head import ScoreHead
from sapwood._models.nn.streams import StreamGates


def add_modules(model: nn.Module, factory: ModuleFactory, new_rows: range) -> None:
    """Gives an empty model its trunk and its head. `new_rows` of the embedding and the head train beside adapters."""
    config = factory.config
    trained_rows = TrainedRows.of(new_rows, config.hidden_size) if new_rows else None
    trunk = _add_trunk(model, factory)
    _add_embeddings(trunk, factory.within("trunk"), trained_rows)
    _add_blocks(trunk, factory.within("trunk").within("blocks"))
    if not factory.execution.stage.is_last:
        return
    _add_final_norm(trunk, factory.within("trunk"))
    if config.labels:
        model.score = ScoreHead(config.labels, config.hidden_size, factory.execution.tensor.size)
    elif config.tie_word_embeddings:
        head = _output_head(factory, trained_rows)
        head.weight = trunk.child("embedding").weight
        model.lm_head = head
    else:
        model.lm_head = _output_head(factory, TrainedRows.of(new_rows, config.hidden_size) if new_rows else None)


def _add_trunk(model: nn.Module, factory: ModuleFactory) -> NamedModule:
    """Adds and returns the trunk. In a multimodal model it stands a level deeper."""
    parent = model
    *outer_names, trunk_name = factory.config.name_of("trunk").split(".")
    for name in outer_names:
        child = nn.Module()
        parent.add_module(name, child)
        parent = child
    trunk = NamedModule(factory.config)
    parent.add_module(trunk_name, trunk)
    return trunk


def _add_embeddings(trunk: NamedModule, factory: ModuleFactory, trained_rows: TrainedRows | None) -> None:
    config = factory.config
    stage = factory.execution.stage
    tensor = factory.execution.tensor
    # With tied embeddings, each end of a pipeline has a copy.
    if stage.is_first or (stage.is_last and config.tie_word_embeddings):
        first_token = tensor.chunk(config.vocab_size).start
        embedding = Embedding(config.vocab_size, config.hidden_size, first_token, trained_rows, config.pad_token_id)
        trunk.add("embedding", embedding)
    if stage.is_first and config.learned_positions:
        first_position = tensor.chunk(config.learned_positions).start
        trunk.add("positions", Embedding(config.learned_positions, config.hidden_size, first_position))
    if stage.is_first and config.per_layer_table:
        trunk.add("per_layer", PerLayerEmbeddings(factory, *config.per_layer_table))
    if stage.is_first and config.ngrams:
        layers = enumerate(config.ngram_layers)
        tables = {str(layer): NGramTable(factory, config.ngrams, number) for number, layer in layers}
        trunk.add("ngram_tables", nn.ModuleDict(tables))


def _add_blocks(trunk: NamedModule, factory: ModuleFactory) -> None:
    config = factory.config
    stage = factory.execution.stage
    numbers = range(len(config.layers)) if stage.layers is None else stage.layers
    blocks = {}
    for number in numbers:
        block_class = Block if number < len(config.main_layers) else MTPBlock
        blocks[str(number)] = block_class(factory.within(str(number)), number)
    trunk.add("blocks", nn.ModuleDict(blocks))


def _add_final_norm(trunk: NamedModule, factory: ModuleFactory) -> None:
    config = factory.config
    if config.streams:
        trunk.add("final_streams", StreamGates(factory.within("final_streams"), config.streams, writes=False))
    else:
        trunk.add("norm", factory.norm(config.hidden_size, config.final_norm))


def _output_head(factory: ModuleFactory, trained_rows: TrainedRows | None) -> OutputHead:
    config = factory.config
    first_token = factory.execution.tensor.chunk(config.vocab_size).start
    settings = replace(factory.execution.head, cap=config.logit_cap, first_token=first_token)
    return OutputHead(config.vocab_size, config.hidden_size, settings, trained_rows)
