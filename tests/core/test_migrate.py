"""`compatfix migrate`: what it writes, what it leaves, and that nothing else in a file changes."""

import ast
import json

import pytest
from hypothesis import given, settings, strategies

from compatfix.doctor.pins import environment
from compatfix.source.migrating import rewriting
from compatfix.source.migrating.changes import CallEdit, Change

NEW = {"transformers": "5.27.1", "accelerate": "1.16.0", "trl": "1.20.0", "peft": "0.22.0"}
START = "import transformers as hf\ntokenizer = hf.AutoTokenizer.from_pretrained('x')\n"


@pytest.fixture
def migrate(command, tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "read_stack", lambda: (dict(NEW), []))
    monkeypatch.chdir(tmp_path)

    def run(content, *words, name="job.py", origin="4.47.1"):
        (file := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        status, out, errors = command("migrate", name, "--from", origin, *words)
        once = file.read_bytes()
        command("migrate", name, "--from", origin, *words)
        assert file.read_bytes() == once and not errors
        return status, once if isinstance(content, bytes) else once.decode(), " ".join(out.split())

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "hf.BertModel.from_pretrained(n, use_auth_token=t)",
            'hf.BertModel.from_pretrained(n, token=t, dtype="float32")',
        ),
        ("hf.AutoModel.from_pretrained(n, torch_dtype=None)", 'hf.AutoModel.from_pretrained(n, dtype="float32")'),
        ("len(tokenizer.apply_chat_template(m))", "len(tokenizer.apply_chat_template(m, return_dict=False))"),
        (
            "tokenizer.encode_plus(tokenizer.apply_chat_template(m, tokenize=False))",
            "tokenizer(tokenizer.apply_chat_template(m, tokenize=False))",
        ),
        (
            "tokenizer.batch_encode_plus(a, max_length=8, pad_to_max_length=True)",
            'tokenizer(a, max_length=8, padding="max_length", truncation=True)',
        ),
        (
            "m = hf.CLIPModel(c).to(d)\nm.get_text_features(x)[0]",
            "m = hf.CLIPModel(c).to(d)\nm.get_text_features(x).pooler_output[0]",
        ),
        ("hf.Trainer(m, tokenizer=tokenizer)", "hf.Trainer(m, processing_class=tokenizer)"),
        ("hf.ViTFeatureExtractor()", "hf.ViTImageProcessor()"),
        (
            "from transformers import CLIPFeatureExtractor as F, BertModel",
            "from transformers import CLIPImageProcessor as F\nfrom transformers import BertModel",
        ),
        (
            "if x:\n    from transformers.modeling_utils import Conv1D, ModelOutput",
            "if x:\n    from transformers.pytorch_utils import Conv1D\n    from transformers.utils import ModelOutput",
        ),
        (
            "from transformers import AdamW\nAdamW(p, eps=1e-8)",
            "from torch.optim import AdamW\nAdamW(p, eps=1e-8, weight_decay=0.0)",
        ),
        (
            "hf.pipeline('ner', m, grouped_entities=True, dtype=d)",
            "hf.pipeline('ner', m, dtype=d, aggregation_strategy=\"simple\")",
        ),
        (
            "hf.TrainingArguments(\n    'o',  # where\n    overwrite_output_dir=True,  # why\n    "
            "group_by_length=True,\n    warmup_ratio=r,  # last\n)",
            "hf.TrainingArguments(\n    'o',  # where\n    # why\n    warmup_steps=r,  # last\n    "
            'optim="adamw_torch",\n    report_to="all",\n    train_sampling_strategy="group_by_length",\n)',
        ),
    ],
)
def test_what_is_rewritten(migrate, old, new):
    assert migrate(f"{START}{old}\n")[:2] == (0, f"{START}{new}\n")
    assert migrate(f"{START}{new}\n", origin="5.27.1")[:2] == (0, f"{START}{new}\n")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("hf.AutoModel.from_pretrained(n, **options)", "unless the unpacked keywords"),
        ("def f(thing):\n    return thing.apply_chat_template(m)", "If this is a tokenizer"),
        ("def f(model):\n    return model.get_image_features(x)", "add .pooler_output"),
        ("tokenizer.batch_decode(out[0])", "one sequence"),
        ("layer.register_forward_hook(lambda m, i, output: output[0])", "output[0] in this hook"),
        ("hf.AutoFeatureExtractor.from_pretrained(n)", "for audio only"),
        ("hf.ViTImageProcessor.from_pretrained(n)", "use ViTImageProcessorPil"),
        ("hf.pipeline('summarization', dtype=d)", "apply() restores it"),
        ("p = hf.pipeline('sentiment-analysis', return_all_scores=True, dtype=d)\np(t)[0][1]", "sorted by score"),
        ("from transformers import AdamW\nmake(AdamW)", "weight_decay=0.0"),
        ("from trl import DataCollatorForCompletionOnlyLM", "prompt and completion"),
        ("import trl\ntrl.GRPOConfig(optim=o, report_to=r)", "old pins"),
        ("f'{tokenizer.apply_chat_template(m)}'", "by hand"),
    ],
)
def test_what_is_left_is_listed_by_doctor_too(migrate, command, code, cause):
    status, content, out = migrate(START + code)
    assert (
        (status, content) == (1, START + code)
        and cause in out
        and f"job.py:{len(START.splitlines()) + 1}" in out.replace(":4", ":3")
    )
    status, out, _ = command("doctor", "job.py", "--from", "4.47.1", "--json")
    assert status == 1 and {change["line"] for change in json.loads(out)["changes"]} <= {3, 4} != set()


def test_a_length_that_the_old_pipeline_ignored_is_listed(migrate):
    code = f"{START}p = hf.pipeline('text-generation', dtype=d)\np(t, max_length=30)\n"
    listed = ["ignored max_length" in migrate(code, origin=old)[2] for old in ("4.51.3", "4.57.6", "5.20.0")]
    assert listed == [False, True, False]
    assert migrate(code.replace("=30", "=30, max_new_tokens=9"), origin="4.57.6")[0] == 0


def test_feature_extractors_for_audio_stay_and_those_for_images_are_listed(migrate):
    assert migrate(f"{START}hf.AutoFeatureExtractor.from_pretrained(n)(x, sampling_rate=r)")[0] == 0
    assert migrate(f"{START}hf.WhisperFeatureExtractor.from_pretrained(n)")[0] == 0
    assert "ViTImageProcessorPil" in migrate(f"{START}hf.ViTFeatureExtractor.from_pretrained(n)")[2]


def test_processors_and_pipelines_that_resize_images_are_listed(migrate):
    processor = f"{START}p = hf.AutoProcessor.from_pretrained(n)\n"
    assert "torchvision" in migrate(f"{processor}p(text=t, images=i)")[2]
    assert "torchvision" in migrate(f"{START}hf.pipeline('image-classification', dtype=d)")[2]
    assert "torchvision" in migrate(f"{START}hf.pipeline('image-classification', dtype=d, use_fast=False)")[2]
    assert migrate(f"{processor}p(audio=a)")[0] == 0
    assert migrate(f"{START}hf.pipeline('image-classification', dtype=d, image_processor=p)")[0] == 0


def test_old_pins_give_trls_old_defaults(migrate, tmp_path):
    (tmp_path / "old.txt").write_text("transformers==4.49.0\ntrl==0.15.2\n")
    status, content, _ = migrate("from trl import GRPOConfig\nGRPOConfig(beta=0.1, fp16=True)\n", origin="old.txt")
    given = {keyword.arg: keyword.value.value for keyword in ast.parse(content).body[1].value.keywords}
    assert (
        status == 0
        and (given["beta"], given["temperature"], given["loss_type"]) == (0.1, 0.9, "bnpo")
        and "bf16" not in given
    )


@pytest.mark.parametrize(("encoding", "newline"), [("latin-1", "\r\n"), ("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_encodings_and_line_ends_stay(migrate, encoding, newline):
    def file(call):
        lines = [
            f"# coding: {encoding.removesuffix('-sig')}",
            "import transformers\f",
            "é = 'é'; transformers.Trainer(  # é",
            f"\t{call}=é)",
        ]
        return newline.join(lines).encode(encoding)

    assert migrate(file("tokenizer"))[:2] == (0, file("processing_class"))


def test_a_notebook_keeps_its_outputs_and_its_layout(migrate):
    def notebook(keyword):
        sources = (["!pip install x\n", "import transformers"], ["%%time\n", f"transformers.Trainer({keyword}='é')"])
        cells = [
            {"cell_type": "code", "metadata": {"source": "x"}, "outputs": [1.50], "source": lines} for lines in sources
        ]
        return json.dumps({"cells": cells, "nbformat": 4}, indent=1, ensure_ascii=False).replace("1.5", "1.50") + "\n"

    assert migrate(notebook("tokenizer"), name="job.ipynb")[:2] == (0, notebook("processing_class"))


def test_a_dry_run_prints_a_diff_and_a_broken_file_is_named(migrate, command, tmp_path):
    status, content, out = migrate(old := "import transformers\ntransformers.Trainer(tokenizer=t)\n", "--dry-run")
    assert (status, content) == (0, old) and "+transformers.Trainer(processing_class=t)" in out
    (tmp_path / "broken.py").write_text("import transformers\ndef (")
    (tmp_path / "base.py").write_text("from transformers import Trainer\nclass Mine(Trainer): pass\n")
    (tmp_path / "user.py").write_text("from base import Mine\nMine(tokenizer=t)\n")
    status, out, _ = command("migrate", ".", "--from", "4.47.1")
    assert status == 1 and "broken.py" in out and "processing_class" in (tmp_path / "user.py").read_text()
    assert [command("migrate", *words)[0] for words in (["absent.py", "--from", "4.47.1"], [".", "--from", "old"])] == [
        2,
        2,
    ]


SPACES = strategies.sampled_from(["", " ", "\n    ", "  # note\n  ", "\n\n    # note\n    "])


@settings(max_examples=200)
@given(
    strategies.lists(SPACES, min_size=5, max_size=5),
    strategies.sets(strategies.sampled_from("abc")),
    strategies.booleans(),
    strategies.booleans(),
)
def test_any_layout_keeps_its_comments_and_stays_python(spaces, dropped, has_comma, adds):
    text = f"f({spaces[0]}a=1,{spaces[1]}b=2,{spaces[2]}c=3{',' * has_comma}{spaces[3]})\n"
    change = Change(
        "", None, 1, "", ast.parse(text).body[0].value, CallEdit(drop=dropped, add={"d": "4"} if adds else {})
    )
    new = rewriting.rewritten(text, [change], None)
    assert [keyword.arg for keyword in ast.parse(new).body[0].value.keywords] == [
        *sorted({*"abc"} - dropped),
        *"d" * adds,
    ]
    assert new.count("# note") == text.count("# note")
