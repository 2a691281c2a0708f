"""Everything about a run that is settled before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path

from surefit.config import DEFAULT_BATCH_SIZE, Config, DataConfig, LoraAdapter, Source
from surefit.config.intervals import steps_between
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Emit, Note
from surefit.data.corpus import Corpus
from surefit.data.tokenization.encoder import Encoder
from surefit.data.tokenization.vocabulary import Vocabulary, load_tokenizer
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.saved_model import ModelSource


@dataclass(frozen=True)
class Prepared:
    config: Config  # with every `auto` resolved that does not depend on the hardware
    architecture: Architecture
    vocabulary: Vocabulary
    corpus: Corpus


def prepare(config: Config, emit: Emit, role: str = "train") -> Prepared:
    architecture = architecture_of(config)
    config = _without_dropout(_with_defaults(config))
    _refuse_unfit_quantization(config, architecture)
    config, table_size = _with_adapters_tokens(config, architecture.text.vocab_size)
    vocabulary = Vocabulary(
        config,
        architecture.encoder_decoder,
        table_size,
        architecture.text.pad_token_id if architecture.scores else None,
    )
    if architecture.scores:
        architecture.text.pad_token_id = vocabulary.tokenizer.pad_token_id
    added = added_tokens(config, architecture)
    if config.data.max_length == "auto":
        length = architecture.natural_length(vocabulary.tokenizer) - added
        if length < 2:
            keys = "adapter.virtual_tokens and objective.max_new_tokens"
            raise Diagnosis(
                "bad-config",
                f"{added} virtual or new tokens leave the model no room for an example",
                help=f"lower {keys}",
            )
        config = config.with_values(data=config.data.with_values(max_length=length))
    corpus = Corpus(config, vocabulary, emit, role)
    check_positions(corpus.longest + added, config, architecture, emit)
    cadences = {
        key: steps_between(getattr(config.train, key), corpus.steps.total, corpus.steps.per_epoch)
        for key in ("eval_every", "save_every")
    }
    config = config.with_values(data=_as_read(config.data, corpus), train=config.train.with_values(**cadences))
    return Prepared(config, architecture, vocabulary, corpus)


def architecture_of(config: Config) -> Architecture:
    architecture = read_architecture(config.model)
    return architecture.as_scorer(labels=1) if config.objective.trains_scorer else architecture


def further_models(config: Config) -> dict[str, ModelSource]:
    from surefit.training.trained_model import TrainedModel

    return {
        name: TrainedModel.find(name, config.model.trust_remote_code) for name in config.objective.named_models.values()
    }


def added_tokens(config: Config, architecture: Architecture) -> int:
    """The positions that an example takes besides its own."""
    return config.virtual_tokens + (0 if architecture.encoder_decoder else config.objective.sampled[1])


def _without_dropout(config: Config) -> Config:
    """An adapter that is continued may have been trained with some."""
    if config.objective.uses_dropout or not isinstance(config.adapter, LoraAdapter):
        return config
    return config.with_values(adapter=config.adapter.with_values(dropout=0.0))


def _with_defaults(config: Config) -> Config:
    train, optimizer, adapter, objective = config.train, config.optimizer, config.adapter, config.objective
    if adapter and adapter.init_from:
        from surefit.models.stored_adapters import inherit

        adapter = inherit(adapter)
    train = train.with_values(
        epochs=train.epochs or (None if train.steps else 1.0),
        batch_size=train.batch_size or (None if train.batch_tokens else DEFAULT_BATCH_SIZE),
        keep_best=bool(train.patience) if train.keep_best == "auto" else train.keep_best,
    )
    optimizer = optimizer.with_values(lr=config.rate)
    objective = objective.at_rate(config.rate)
    return config.with_values(train=train, optimizer=optimizer, adapter=adapter, objective=objective)


def _with_adapters_tokens(config: Config, table_size: int) -> tuple[Config, int]:
    """An adapter that learned new tokens goes on with the tokenizer that knows them."""
    folder = config.adapter and config.adapter.init_from
    if not folder or not Path(folder, "tokenizer_config.json").is_file():
        return config, table_size
    from surefit.models.stored_adapters import was_made_for

    tokens = len(load_tokenizer(folder, trust_remote_code=config.model.trust_remote_code))
    if not was_made_for(folder, tokens):
        return config, table_size
    model = config.model.with_values(tokenizer=config.model.tokenizer or folder)
    return config.with_values(model=model), max(tokens, table_size)


def _as_read(data: DataConfig, corpus: Corpus) -> DataConfig:
    """Return the settings with the format, the template and the day that the rows were found to need."""
    encoders = corpus.encoders + corpus.held_out_encoders
    format = encoders[0].shape.format
    templates = {each.default_template for each in encoders if each.template and not each.source.chat_template}
    shared = templates.pop() if len(templates) == 1 else None

    def source_of(encoder: Encoder) -> Source:
        own = None if shared else encoder.default_template
        template = encoder.source.chat_template or own
        return encoder.source.with_values(
            format=None if encoder.shape.format == format else encoder.shape.format, chat_template=template
        )

    prints_date = any(each.template and each.template.prints_date for each in encoders)
    return data.with_values(
        format=format,
        chat_template=data.chat_template or shared,
        date=data.day if prints_date else data.date,
        train=list(map(source_of, corpus.encoders)),
        eval=list(map(source_of, corpus.held_out_encoders)) or None,
    )


def _refuse_unfit_quantization(config: Config, architecture: Architecture) -> None:
    stored, name = architecture.stored_quantization, config.model.name
    if architecture.is_dequantized and config.model.quantize != "none":
        message = f"{name} comes as MXFP4, and is widened for training; it cannot be quantized again in that load"
        raise Diagnosis("bad-config", message, help="remove model.quantize")
    if stored is None or config.model.init == "random":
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
    longest = max(longest, config.objective.sampled[1])  # a decoder of its own holds the answer alone
    if not architecture.positions or longest <= architecture.positions:
        return
    message = f"the longest example takes {longest} positions, and {config.model.name} has {architecture.positions}"
    if not architecture.rotary:
        hint = f"set data.max_length to {architecture.positions - added_tokens(config, architecture)} or less"
        hint += ", or lower objective.max_new_tokens" * bool(config.objective.sampled[1])
        raise Diagnosis("bad-config", message, help=hint)
    emit(Note(f"{message}; its rotary embedding goes on, but it was not trained that far", warning=True))
