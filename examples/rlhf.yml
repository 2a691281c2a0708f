# An actor, a reward model from scores, and PPO with a critic, on ChatLLaMA's data files.
# Every stage uses every rank, under any launcher.
model: {name: facebook/opt-1.3b}
data: {max_length: 2048}
optimizer: {lr: 9.0e-6, schedule: constant}
parallel: {engine: deepspeed, zero_stage: 2, offload: optimizer}
stages:
  actor:
    data: {train: datasets/actor_training_data.json}
  reward:
    model: {name: facebook/opt-125m}
    data: {train: datasets/reward_training_data.json}
    objective: {type: reward}
  rl:
    data: {train: datasets/rlhf_training_data.json, max_length: 1024}
    objective: {type: ppo, critic: reward, critic_lr: 9.0e-6, max_new_tokens: 512, entropy_weight: 0.02}
    train: {steps: 100, batch_size: 64}
    optimizer: {lr: 5.0e-6}
output: runs/rlhf
