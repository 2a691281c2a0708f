"""Everything about a run that is settled before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path

from surefit.config import Config, DataConfig, LoraAdapter, PromptAdapter, Source
from surefit.data.corpus import Corpus
from surefit.data.encoding import Encoder
from surefit.data.vocabulary import Vocabulary, load_tokenizer
from surefit.diagnoses import Diagnosis
from surefit.events import Emit, Note
from surefit.models.architecture import Architecture, read_architecture

DEFAULT_BATCH_SIZE = 16
DEFAULT_RATES = {type(None): 2e-5, LoraAdapter: 2e-4, PromptAdapter: 1e-2}


@dataclass(frozen=True)
class Prepared:
    config: Config  # with every `auto` resolved that does not depend on the hardware
    architecture: Architecture
    vocabulary: Vocabulary
    corpus: Corpus


def prepare(config: Config, emit: Emit) -> Prepared:
    architecture = read_architecture(config.model)
    config = _with_defaults(config)
    _refuse_unfit_quantization(config, architecture)
    config, table_size = _with_adapters_tokens(config, architecture.text.vocab_size)
    vocabulary = Vocabulary(config, architecture.encoder_decoder, table_size)
    if config.data.max_length == "auto":
        length = architecture.natural_length(vocabulary.tokenizer) - config.virtual_tokens
        if length < 2:
            raise Diagnosis(
                "bad-config", f"{config.virtual_tokens} virtual tokens leave the model no room for an example"
            )
        config = config.with_values(data=config.data.with_values(max_length=length))
    corpus = Corpus(config, vocabulary, emit)
    check_positions(corpus.longest + config.virtual_tokens, config, architecture, emit)
    return Prepared(config.with_values(data=_with_formats(config.data, corpus)), architecture, vocabulary, corpus)


def _with_defaults(config: Config) -> Config:
    train, optimizer, adapter = config.train, config.optimizer, config.adapter
    if adapter and adapter.init_from:
        from surefit.models.adapters import inherit

        adapter = inherit(adapter)
    train = train.with_values(
        epochs=train.epochs or (None if train.steps else 1.0),
        batch_size=train.batch_size or (None if train.batch_tokens else DEFAULT_BATCH_SIZE),
        keep_best=bool(train.patience) if train.keep_best == "auto" else train.keep_best,
    )
    if optimizer.lr == "auto":
        optimizer = optimizer.with_values(lr=DEFAULT_RATES[type(adapter)])
    return config.with_values(train=train, optimizer=optimizer, adapter=adapter)


def _with_adapters_tokens(config: Config, table_size: int) -> tuple[Config, int]:
    """An adapter that learned new tokens goes on with the tokenizer that knows them."""
    folder = config.adapter and config.adapter.init_from
    if not folder or not Path(folder, "tokenizer_config.json").is_file():
        return config, table_size
    from surefit.models.adapters import was_made_for

    tokens = len(load_tokenizer(folder, trust_remote_code=config.model.trust_remote_code))
    if not was_made_for(folder, tokens):
        return config, table_size
    model = config.model.with_values(tokenizer=config.model.tokenizer or folder)
    return config.with_values(model=model), max(tokens, table_size)


def _with_formats(data: DataConfig, corpus: Corpus) -> DataConfig:
    first = corpus.encoders[0].shape.format

    def named(encoders: list[Encoder]) -> list[Source]:
        return [e.source.with_values(format=None if e.shape.format == first else e.shape.format) for e in encoders]

    return data.with_values(format=first, train=named(corpus.encoders), eval=named(corpus.held_out_encoders) or None)


def _refuse_unfit_quantization(config: Config, architecture: Architecture) -> None:
    stored, name = architecture.stored_quantization, config.model.name
    if stored is None:
        return
    if stored not in ("int8", "nf4", "fp4"):
        hint = "name the model's unquantized weights, with model.quantize: nf4"
        raise Diagnosis("bad-weights", f"{name} is quantized by {stored}; only bitsandbytes weights train", help=hint)
    if config.model.quantize not in ("none", stored):
        message = f"model.quantize is {config.model.quantize}, but {name} comes as {stored}"
        raise Diagnosis("bad-config", message, help="remove model.quantize")
    if not config.adapter:
        raise Diagnosis(
            "bad-config", f"{name} comes quantized, and quantized weights are frozen", help="add an adapter"
        )


def check_positions(longest: int, config: Config, architecture: Architecture, emit: Emit) -> None:
    if not architecture.positions or longest <= architecture.positions:
        return
    message = f"the longest example takes {longest} positions, and {config.model.name} has {architecture.positions}"
    if not architecture.rotary:
        hint = f"set data.max_length to {architecture.positions - config.virtual_tokens} or less"
        raise Diagnosis("bad-config", message, help=hint)
    emit(Note(f"{message}; its rotary embedding goes on, but it was not trained that far", warning=True))
