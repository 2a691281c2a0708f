"""Reinforcement learning samples answers, rewards them and updates the policy, by PPO or GRPO."""
