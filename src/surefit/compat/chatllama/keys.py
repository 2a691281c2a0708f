"""Lists the rule for each key of ChatLLaMA's config.yaml, in its older and its newer form, and of its PEFT file."""

from surefit.compat.key_rules import Combined, NotNeeded, Rules, Translated, Unsupported, each, within
from surefit.config.sections import Count, Integer, Name

OWN_LOADER = NotNeeded("it is for ChatLLaMA's own loader of Meta's checkpoints")
EVERY_SECTION: Rules = {
    "deepspeed_enable": Combined("parallel.engine", bool),
    "deepspeed_config_path": Combined("parallel.deepspeed_config", Name),
    "accelerate_enable": Combined("parallel.engine", bool),
    "checkpoint_name": Unsupported("resuming from ChatLLaMA's checkpoints", "set it to null"),
    **each("debug iteration_per_print", NotNeeded("every step is logged")),
    **each("device device_type", NotNeeded("surefit starts, places and watches its own ranks")),
}
MODEL: Rules = EVERY_SECTION | {
    "model": Combined("model.name", Name),
    "max_sequence_length": Combined("data.max_length", Count),
}
TRAINED: Rules = MODEL | {
    "train_dataset_path": Combined("data.train"),
    "validation_dataset_path": Combined("data.eval"),
    "batch_size": Combined("train.batch_size", Count),
    "epochs": Combined("train.epochs"),
    "lr": Combined("optimizer.lr"),
    "checkpoint_steps": Combined("train.save_every"),
}
SCORER: Rules = {
    "model_folder": NotNeeded("every stage is a folder in the actor's model_folder"),
    "model_head_hidden_size": Combined("a warning, since the head is always linear", Count),
    "peft_enable": Unsupported("ChatLLaMA's adapters on scorers", "give stages.reward.adapter.type=lora"),
    "peft_config_path": NotNeeded("it only tunes an adapter on a scorer"),
    **each("llm_* is_reward", NotNeeded("it is for the script that makes the scores")),
}
KEYS: Rules = {
    **within(
        "trainer_config",
        EVERY_SECTION
        | {
            "examples_path": Combined("data.train"),
            "actor_lr": Combined("optimizer.lr"),
            "critic_lr": Combined("objective.critic_lr"),
            "actor_eps_clip": Combined("objective.clip"),
            "critic_eps_clip": Combined("objective.value_clip"),
            "beta_s": Combined("objective.entropy_weight"),
            "gamma_discounted": Combined("objective.gamma"),
            "epochs": Combined("objective.passes"),
            "batch_size": Combined("objective.minibatches", Count),
            **each("num_episodes max_timesteps", Combined("train.steps", Count)),
            **each("num_examples update_timesteps", Combined("train.batch_size", Count)),
            **each("checkpoint_steps update_checkpoint", Combined("train.save_every", Count)),
            **each("checkpoint_folder eps llm_model_id", NotNeeded("ChatLLaMA no longer reads it")),
        },
    ),
    **within(
        "actor_config",
        TRAINED
        | {
            "model_folder": Combined("output", Name),
            "froze_embeddings": Combined("model.frozen", bool),
            "max_tokens": Combined("objective.max_new_tokens", Count),
            "min_tokens": Combined("objective.min_new_tokens", Integer),
            "temperature": Combined("objective.temperature"),
            "n_checkpoints_to_keep": Combined("train.keep_checkpoints"),
            "peft_enable": Combined("adapter.type", bool),
            "peft_config_path": Combined("adapter.type", Name),
            **each("tokenizer_path tokenizer_folder use_fairscale", OWN_LOADER),
            **each("additonal_prompt_tokens additional_prompt_tokens", NotNeeded("prompts are measured exactly")),
        },
    ),
    **within("reward_config", TRAINED | SCORER),
    **within(
        "critic_config",
        MODEL
        | SCORER
        | {
            "model": Combined("objective.critic", Name),
            "max_sequence_length": NotNeeded("the critic reads the actor's sequences whole"),
        },
    ),
}

PEFT: Rules = {
    "r": Translated("adapter.rank"),
    "lora_alpha": Translated("adapter.alpha"),
    "lora_dropout": Translated("adapter.dropout"),
    "target_modules": Translated("adapter.targets"),
    "modules_to_save": Translated("adapter.modules_to_save"),
    "layers_to_transform": Translated("adapter.layers"),
    "use_rslora": Translated("adapter.rslora"),
    "use_dora": Translated("adapter.dora"),
    "bias": Unsupported("training biases beside LoRA"),
    "init_lora_weights": Unsupported("LoRA initializations other than the usual", off_values=("true",)),
    "inference_mode": Unsupported("an adapter that is not trained"),
    **each("fan_in_fan_out task_type merge_weights enable_lora", NotNeeded("it follows from the model's own files")),
}
