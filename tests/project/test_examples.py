"""The models in examples/, each beside the same model on stock layers."""

import re

import pytest
from frameworks import modules_of
from harness import PLATFORM, run_python

pytestmark = pytest.mark.exhaustive


def require_hub(model):
    """Skips where the model is neither cached nor within reach. A wrong name is still a failure."""
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors")
    pytest.importorskip("tokenizers")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"cannot reach Hugging Face for {model}: {error.__cause__ or error}")


class Example:
    """Runs a script, and reads what examples/comparison.py printed."""

    def __init__(self, name, framework, model=None):
        modules_of(framework)
        if model:
            require_hub(model)
        self.text = run_python(f"examples/{name}.py", JAXNORM_IMPLEMENTATION="native").stdout

    def _numbers(self, label, pattern):
        match = re.search(f"^{label}: {pattern}$", self.text, re.MULTILINE)
        assert match, self.text
        return [*map(float, match.groups())]

    def agreed(self, label, tolerance=1e-4):
        stock, ours = self._numbers(label, r"stock (\S+), jaxnorm (\S+)")
        assert ours == pytest.approx(stock, tolerance, 1e-5), label
        return ours

    def difference(self, label):
        return self._numbers(label, r"differ by (\S+)")[0]

    def calls(self):
        found = re.findall(r"^  (\d+) x (\w+) on (\w+)$", self.text, re.MULTILINE)
        assert {where for _, _, where in found} == {PLATFORM}
        return {op: int(count) for count, op, _ in found}


def both_ways(**counts):
    return counts | {f"{op}_backward": count for op, count in counts.items()}


def test_gpt2_reads_writes_and_learns():
    example = Example("gpt2_nnx", "nnx", "distilbert/distilgpt2")
    # The text varies with Python's version. Untrained weights would give tens of thousands.
    assert example.agreed("perplexity after tuning") < example.agreed("perplexity") < 100
    assert example.agreed("largest value in the residual stream") > 1000
    for step in (1, 2, 3):
        example.agreed(f"loss at step {step}")
    stock, ours = re.findall(r"writes: (.*)", example.text)
    assert ours == stock
    assert len(ours.split()) > 10
    assert example.calls() == both_ways(add_layer_norm=13, softmax=6, cross_entropy=1)


def test_fine_tuning_without_the_logits_saves_memory():
    example = Example("fine_tune", "nnx", "distilbert/distilgpt2")
    assert example.agreed("loss at step 2") < example.agreed("loss at step 1") < 5
    assert example._numbers("saved", r"(\S+) MiB")[0] > 0


def test_bert_embeds_padded_sentences_and_trains_with_dropout():
    example = Example("bert_haiku", "haiku", "sentence-transformers/all-MiniLM-L6-v2")
    assert example.agreed("similarity of the two cats") > 0.6
    assert example.agreed("similarity of cat and bank") < 0.1
    assert example.difference("embeddings") < 1e-5
    assert example.difference("embeddings with other padding") == 0
    example.agreed("loss with dropout")
    assert example.difference("gradients") < 1e-4
    assert example.calls() == both_ways(layer_norm=1, dropout=7, softmax=6, add_layer_norm=12)


def test_resnet_classifies_and_trains():
    example = Example("resnet_linen", "linen", "timm/resnet18.a1_in1k")
    assert {457, 652} < {example.agreed(f"guess {rank}") for rank in (1, 2, 3)}
    assert example.difference("logits") < 1e-5
    # Rounding flips a few ReLUs, and each step magnifies that.
    assert example.agreed("loss at step 3", 1e-2) < example.agreed("loss at step 1")
    assert example.difference("running statistics") < 1e-2
    assert example.calls()["batch_norm"] == 20


def test_the_unet_block():
    example = Example("unet_equinox", "equinox")
    example.agreed("loss")
    assert example.difference("gradients") < 2e-5
    assert example.calls() == both_ways(group_norm=2)


def test_per_example_gradients():
    example = Example("per_example_gradients", "linen")
    assert example.agreed("longest gradient") > 1  # So clipping had something to do.
    assert example.difference("clipped gradients") < 2e-5
    assert example.calls() == both_ways(layer_norm=1, rms_norm=1)
