"""Reads the configs of a run's reward models and critic, before any weights are loaded."""

from surefit.config import Config, LoraAdapter, PromptAdapter
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.saved_model import ModelSource, is_adapter, stored_architecture
from surefit.models.stored_adapters import inherit_adapter_settings, stored_config
from surefit.models.submodules import missing_head_error, score_heads


def reward_architecture(source: ModelSource) -> Architecture:
    architecture = stored_architecture(source.name, source.weights)
    if not architecture.scores:
        classifier = architecture.as_scorer().skeleton(source.weights.trust_remote_code)
        head = score_heads(classifier)[0]
        raise missing_head_error(source.name, next(classifier.get_submodule(head).named_parameters(head))[0])
    return architecture


def critic_config(config: Config, source: ModelSource) -> tuple[Config, Architecture]:
    """A critic continues its adapter if it has one. Otherwise it trains in full or with LoRA, as the policy does."""
    adapter, weights = config.adapter, source.weights
    if is_adapter(source.name):
        kind = PromptAdapter if stored_config(source.name).is_prompt_learning else LoraAdapter
        adapter = inherit_adapter_settings(kind(init_from=source.name))
    elif adapter:
        lora_settings = adapter.model_dump(include={"rank", "alpha", "rslora"})
        adapter, weights = LoraAdapter(**lora_settings), weights.with_values(quantize=config.model.quantize)
    if isinstance(adapter, LoraAdapter):
        adapter = adapter.with_values(dropout=0.0)
    return config.with_values(model=weights, adapter=adapter), read_architecture(weights).as_scorer(labels=1)
