"""The processes of a run: where each stands, how they meet, and how they agree."""
