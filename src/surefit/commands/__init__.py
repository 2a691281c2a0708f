"""What the commands do: init, plan, eval, generate, export, push, report and verify."""
