import numpy as np
import pytest

import accy
from examples import gpt2

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")


def compare(folder, prompt, count, device):
    """Checks the logits of a prompt, and the greedy tokens after it, against the transformers library's."""
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    with torch.no_grad():
        tokens = torch.tensor([prompt])
        expected = theirs(tokens).logits
        options = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "max_new_tokens": count}
        continued = theirs.generate(tokens, **options)[0].tolist()

    config, weights = gpt2.load(folder, device)
    cache = gpt2.empty_cache(config, 1, len(prompt) + 3, like=weights["wte.weight"])
    logits, _ = accy.jit(gpt2.forward, static_argnums=0)(config, weights, cache, np.array([prompt]), 0)
    np.testing.assert_allclose(logits, expected, atol=1e-3, rtol=0)
    assert prompt + [token.item() for token in gpt2.generate(config, weights, prompt, count)] == continued
    return continued


def test_a_small_random_model(device, tmp_path):
    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_head": 3, "n_embd": 48, "n_positions": 32, "vocab_size": 101}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, bos_token_id=None, eos_token_id=None)
    )
    for parameter in model.parameters():  # Biases start as zeros, which would hide a missing one.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    assert len(set(compare(gpt2.find_model(str(tmp_path)), [5, 99, 0, 42, 7], 12, device)[5:])) > 3


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        return gpt2.find_model("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")


def test_distilgpt2(device, distilgpt2, thorough, opened, capsys):
    if device == "reference" and not thorough:
        pytest.skip("slow on the reference device; pass --thorough")
    if device == "webgpu" and opened(device).adapter.buffer_bytes < 2**28:
        pytest.skip("the embedding is larger than a buffer of this adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    prompt = "The quickest way to learn a language is"
    continued = compare(distilgpt2, tokenizer.encode(prompt), 12, device)
    gpt2.main(prompt, str(distilgpt2), 12, device)
    assert capsys.readouterr().out == tokenizer.decode(continued) + "\n"
