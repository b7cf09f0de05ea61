"""dyt data --save writes what a model's own tokenizer or processor gives."""

import numpy as np
import pytest
import transformers
from task_models import bert, pictures, saved, texts, tokenizer
from trained_models import command, error_line, save


def test_texts_are_saved_as_padded_ids_with_their_mask(tmp_path):
    lines, out = sorted(set(texts(300))), tmp_path / "arrays"
    (file := tmp_path / "texts.txt").write_text("\n".join(lines))
    arguments = "data", file, "--model", saved(tmp_path / "model", bert(), tokenizer())
    assert command(*arguments, "--save", out).exit_code == 0
    ids, mask = (np.load(out / f"{name}.npy") for name in ("input_ids", "attention_mask"))
    rows = [row[real != 0].tolist() for row, real in zip(ids, mask, strict=True)]
    assert sorted(rows) == sorted(tokenizer()(lines)["input_ids"])
    assert "pass --overwrite" in error_line(command(*arguments, "--save", out))
    assert "--model" in error_line(command("data", file, "--save", tmp_path / "other"))


def test_pictures_are_saved_as_the_processor_makes_them(tmp_path):
    model, made = save("vit", tmp_path / "model"), pictures(tmp_path / "data", 9)
    result = command("data", tmp_path / "data", "--model", model, "--save", tmp_path / "arrays")
    assert result.exit_code == 0
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    wanted = processor(made, return_tensors="pt").pixel_values.numpy()
    found = np.load(tmp_path / "arrays/pixel_values.npy")
    assert np.sort(found, axis=0) == pytest.approx(np.sort(wanted, axis=0))
