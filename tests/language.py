"""Tiny random language models, and their losses as transformers itself gives them."""

import math

import pandas as pd
import pytest
import torch

TEXTS = [
    "the cat sat", " a leading space", "two\nlines, and a \"quote\"", "a",
    "ends<|end|>twice<|end|>", "the dog sat on the cat; the cat sat on the mat", "  spaced  out ",
    "é and more",
]  # fmt: skip
LONGEST = 32


def tokenizer():
    """A token for each byte."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|end|>")


def gpt2(seed, head="GPT2LMHeadModel"):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=257, n_positions=LONGEST, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return getattr(transformers, head)(config).eval()


def llama(seed):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=257, max_position_embeddings=LONGEST, hidden_size=16, intermediate_size=8,
        num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5, rope_theta=3.0,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).eval()


def saved(module, folder, **options):
    module.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return module


def write_texts(folder):
    sites = ["north", "south"] * (len(TEXTS) // 2)
    pd.DataFrame({"text": TEXTS, "site": sites}).to_csv(folder / "validation.csv", index=False)
    return folder / "validation.csv"


def perplexity(module, texts=TEXTS, tokens=None):
    """One text at a time, so with no padding."""
    total, count, tokens = 0.0, 0, tokens or tokenizer()
    for text in texts:
        ids = tokens(text, return_tensors="pt").input_ids[:, :LONGEST]
        if predicted := ids.shape[1] - 1:
            with torch.no_grad():
                total += module.eval()(input_ids=ids, labels=ids).loss.item() * predicted
            count += predicted
    return math.exp(total / count)


def served_perplexity(public):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    module = AutoModelForCausalLM.from_pretrained(public)
    return perplexity(module, tokens=AutoTokenizer.from_pretrained(public))
