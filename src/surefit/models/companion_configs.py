"""What the further models of a run are, read before any weights are: its reward models, and a critic."""

from surefit.config import Config, LoraAdapter, PromptAdapter
from surefit.models.architecture import Architecture, read_architecture
from surefit.models.parts import headless, score_heads
from surefit.models.saved_model import ModelSource, is_adapter, stored_architecture
from surefit.models.stored_adapters import inherit, stored_config


def reward_architecture(located: ModelSource) -> Architecture:
    architecture = stored_architecture(located.name, located.weights)
    if not architecture.scores:
        classifier = architecture.as_scorer().skeleton(located.weights.trust_remote_code)
        head = score_heads(classifier)[0]
        raise headless(located.name, next(classifier.get_submodule(head).named_parameters(head))[0])
    return architecture


def critic_config(config: Config, located: ModelSource) -> tuple[Config, Architecture]:
    """A critic goes on with an adapter that it has. Otherwise it is trained in full or with LoRA, as the policy is."""
    adapter, weights = config.adapter, located.weights
    if is_adapter(located.name):
        kind = PromptAdapter if stored_config(located.name).is_prompt_learning else LoraAdapter
        adapter = inherit(kind(init_from=located.name))
    elif adapter:
        own = adapter.model_dump(include={"rank", "alpha", "rslora"})
        adapter, weights = LoraAdapter(**own), weights.with_values(quantize=config.model.quantize)
    if isinstance(adapter, LoraAdapter):
        adapter = adapter.with_values(dropout=0.0)
    return config.with_values(model=weights, adapter=adapter), read_architecture(weights).as_scorer(labels=1)
