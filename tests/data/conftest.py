import pytest

from running import prepared, write_rows


@pytest.fixture
def seen(config, tmp_path):
    """Each training example as text, with its supervised tokens in ⟦brackets⟧."""

    def read(rows, *overrides, heard=None):
        source = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        ready = prepared(config | {"data": {"train": source}}, *overrides, heard=heard)
        decode = ready.vocabulary.tokenizer.decode
        texts = []
        for example in ready.corpus.in_file_order():
            if not example.layout.labels_copy_inputs:
                texts.append(f"{decode(example.input_ids)}⟦{decode(example.labels)}⟧")
                continue
            on = example.labels != -100
            assert (example.labels[on] == example.input_ids[on]).all()
            cuts = [0, *(n for n in range(1, len(on)) if on[n] != on[n - 1]), len(on)]
            runs = [(decode(example.input_ids[a:b]), on[a]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
            texts.append("".join(f"⟦{text}⟧" if supervised else text for text, supervised in runs))
        return texts

    return read
