"""Reads codes.toml, the source of both `surefit explain` and docs/diagnoses.md."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PAGE_OPENING = """\
# Diagnoses

<!-- Made by `surefit explain --page`, from src/surefit/core/codes.toml. -->

A diagnosis has a stable code, a place (`at`), evidence (`saw`) and advice (`help`). It is printed and written to
`summary.json`, with the `rank` if one rank is at fault. `surefit explain CODE` prints that code's section of this page.

```
error[bad-row]: output is missing
  at   train.jsonl line 12, field output
  help fix the row, or set data.bad_rows to drop to leave out and count such rows
```

A code that can warn may be listed in `checks.warn`. That check then prints `warning[CODE]` once, and the run continues.

| code | cause | can warn |
|---|---|---|"""


@dataclass(frozen=True)
class Code:
    name: str
    cause: str
    why: str
    remedy: str
    can_warn: bool = False

    def explanation(self) -> str:
        warning = [f"To make this a warning, set `checks.warn` to `[{self.name}]`."] * self.can_warn
        return "\n\n".join(text.strip() for text in [self.cause, self.why, self.remedy, *warning])


@cache
def codes() -> dict[str, Code]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: Code(name, **entry) for name, entry in entries.items()}


def page() -> str:
    known = codes().values()
    rows = [f"| [`{code.name}`](#{code.name}) | {code.cause} | {'yes' * code.can_warn} |" for code in known]
    return "\n".join([PAGE_OPENING, *rows, *(f"\n## {code.name}\n\n{code.explanation()}" for code in known)])
