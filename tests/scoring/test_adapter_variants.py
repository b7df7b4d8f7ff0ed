"""Each of peft's variants scores and exports as peft runs it, or is refused by name."""

import copy
import json
from collections import OrderedDict

import pytest
import torch
from helpers import arrays, assert_runs_as, portfolio, row
from torch import nn

from dpmerge import InputError, Merge, export, load_portfolio, verify

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::RuntimeWarning"
)
X = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
BASE = {"name": "base", "file": "base.pt", "public_only": "yes", "activation": "tanh"}
PISSA, OLORA, DORA = (
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "olora"},
    {"use_dora": True},
)
VARIANTS = {
    "plain": {},
    "pissa": PISSA,
    "olora": OLORA,
    "dora": DORA,
    "lora_bias": {"lora_bias": True},
    "alpha_pattern": {"alpha_pattern": {"fc2": 11}},
    "patterns": {"alpha_pattern": {r"^fc[1]": 1.5}, "rank_pattern": {"fc2": 3}, "use_rslora": True},
    "pissa_patterns": {**PISSA, "alpha_pattern": {"fc1": 9}, "rank_pattern": {"fc2": 1}},
    "olora_rslora": {**OLORA, "use_rslora": True},
    "pissa_dora": {**PISSA, **DORA},
    "olora_dora": {**OLORA, **DORA},
    "biases": {"bias": "all"},
    "own_biases": {"bias": "lora_only"},
    "gaussian": {"init_lora_weights": "gaussian"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "nora": {"init_lora_weights": "nora"},
    "mica": {"init_lora_weights": "mica"},
}
WEIGHTS = pytest.mark.parametrize("weights", [[0.7, 0.3], [0, 1]], ids=["average", "single"])


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2)]
    module = nn.Sequential(OrderedDict(zip(["fc1", "a1", "fc2", "a2", "fc3"], layers, strict=True)))
    torch.save(module.state_dict(), tmp_path / "base.pt")
    return module


def trained(peft, base, **settings):
    usual = {"r": 2, "lora_alpha": 5, "target_modules": ["fc1", "fc2"], "modules_to_save": ["fc3"]}
    module = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**usual | settings))
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.2 * torch.randn_like(parameter)
    return module.eval()


def average(modules, weights):
    """peft folds each update into the base. The average of those is the right answer."""
    folded = [copy.deepcopy(module).merge_and_unload() for module in modules]
    states = [module.state_dict() for module in folded]
    folded[0].load_state_dict(
        {k: sum(w * s[k] for w, s in zip(weights, states, strict=True)) for k in states[0]}
    )
    return folded[0].eval()


def saved(folder, modules, base=BASE, **cells):
    for at, module in enumerate(modules):
        module.save_pretrained(folder / f"m{at}", save_embedding_layers=False)
    cells = {"parent": "base", "activation": "tanh"} | cells
    return portfolio(
        folder, *(row(f"m{at}", file=f"m{at}", **cells) for at in range(len(modules))), base
    )


def assert_ships_as_trained(peft, base, modules, weights, models, x=X):
    folder = models.folder
    expected = modules[1] if weights == [0, 1] else average(modules, weights)
    assert_runs_as(expected, models, arrays(folder, x), x, [*weights, 0])
    export(models, Merge("lc", [*weights, 0]), folder / "out", report=False)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder / "out/public").eval()
    ours, theirs = (getattr(out, "logits", out) for out in (loaded(x), expected(x)))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert verify(folder / "out").ok


@WEIGHTS
@pytest.mark.parametrize("variant", VARIANTS)
def test_peft_loads_the_export_as_the_model_that_was_trained(
    tmp_path, peft, base, variant, weights
):
    modules = [trained(peft, base, lora_alpha=alpha, **VARIANTS[variant]) for alpha in (5, 3)]
    assert_ships_as_trained(peft, base, modules, weights, saved(tmp_path, modules))


@pytest.mark.parametrize("pair", [(PISSA, {}), ({"r": 4}, OLORA), (OLORA, PISSA)])
def test_adapters_of_different_starts_average(tmp_path, peft, base, pair):
    modules = [trained(peft, base, **settings) for settings in pair]
    assert_ships_as_trained(peft, base, modules, [0.7, 0.3], saved(tmp_path, modules))


@WEIGHTS
@pytest.mark.parametrize("variant", ["pissa", "olora", "dora", "lora_bias", "pissa_dora"])
def test_whole_state_dicts_load_strictly(tmp_path, peft, base, variant, weights):
    modules = [trained(peft, base, **VARIANTS[variant]) for _ in range(2)]
    for at, module in enumerate(modules):
        torch.save(module.state_dict(), tmp_path / f"{at}.pt")
    rows = [row(f"m{at}", file=f"{at}.pt", activation="tanh", lora_alpha=5) for at in (0, 1)]
    models, expected = portfolio(tmp_path, *rows), average(modules, weights)
    assert_runs_as(expected, models, arrays(tmp_path, X), X, weights)
    export(models, Merge("lc", weights), tmp_path / "out", report=False)
    modules[0].load_state_dict(torch.load(tmp_path / "out/public/model.pt"), strict=True)
    torch.testing.assert_close(modules[0](X), expected(X))


@WEIGHTS
@pytest.mark.parametrize("variant", ["plain", "pissa", "olora", "dora", "lora_bias"])
def test_gpt2s_transposed_layers(tmp_path, peft, hub, variant, weights):
    transformers = pytest.importorskip("transformers")
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=2, initializer_range=0.3, **tokens
    )
    torch.manual_seed(0)
    base = transformers.GPT2ForSequenceClassification(config)
    base.save_pretrained(hub("acme/gpt"))
    # peft gives embeddings neither a bias nor OLoRA's start.
    targets = ["c_attn", "c_proj", *["wte"] * (variant in ("plain", "dora", "pissa"))]
    settings = {"target_modules": targets, "modules_to_save": ["score"], "fan_in_fan_out": True}
    modules = [trained(peft, base, **settings | VARIANTS[variant]) for _ in range(2)]
    for module in modules:
        module.peft_config["default"].base_model_name_or_path = "acme/gpt"
    models = saved(tmp_path, modules, row("spare"), parent="", activation="")
    assert_ships_as_trained(peft, base, modules, weights, models, torch.randint(1, 9, (5, 7)))


@WEIGHTS
@pytest.mark.parametrize("variant", ["plain", "dora", "lora_bias"])
def test_convolutions(tmp_path, peft, variant, weights):
    torch.manual_seed(0)
    layers = {"fc1": nn.Conv2d(1, 4, 3), "a": nn.Tanh(), "f": nn.Flatten(), "fc3": nn.Linear(16, 2)}
    base = nn.Sequential(OrderedDict(layers))
    torch.save(base.state_dict(), tmp_path / "base.pt")
    modules = [trained(peft, base, target_modules=["fc1"], **VARIANTS[variant]) for _ in range(2)]
    chain = {"layers": "Conv2d(), Tanh, Flatten, Linear"}
    models = saved(tmp_path, modules, BASE | chain, **chain)
    assert_ships_as_trained(peft, base, modules, weights, models, torch.randn(6, 1, 4, 4))


@pytest.mark.parametrize("variant", ["pissa", "dora"])
def test_an_average_that_needs_the_base_asks_for_it(tmp_path, peft, base, variant):
    modules = [trained(peft, base, **VARIANTS[variant]) for _ in range(2)]
    models = saved(tmp_path, modules, parent="")
    with pytest.raises(InputError, match=r"PiSSA, OLoRA and DoRA.* parent column"):
        export(models, Merge("lc", [1, 1, 0]), tmp_path / "out", report=False)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_modules": [], "target_parameters": ["fc1.weight"]}, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, peft, base, settings, words):
    with pytest.raises(InputError, match=words):
        saved(tmp_path, [trained(peft, base, **settings)])


def test_another_kind_of_adapter_is_refused_by_name(tmp_path, peft, base):
    config = peft.IA3Config(target_modules=["fc1"], feedforward_modules=[])
    with pytest.raises(InputError, match="IA3"):
        saved(tmp_path, [peft.get_peft_model(base, config)])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"init_lora_weights": "corda"}, "corda"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens"),
        ({"next_years_option": 0}, "next_years_option"),
        ({"use_dora": True}, "use_dora disagrees"),
        ({"lora_bias": True}, "lora_bias disagrees"),
        ({"r": 3}, "whose rank is 2"),
        ({"alpha_pattern": {"fc1": "two"}}, "alpha_pattern"),
        ({"alpha_pattern": {"(a+)+": 2}}, "alpha_pattern"),
        ({"rank_pattern": ["fc1"]}, "rank_pattern"),
    ],
)
def test_settings_that_do_not_fit_are_named(tmp_path, peft, base, change, words):
    saved(tmp_path, [trained(peft, base)])
    config = tmp_path / "m0/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=words):
        load_portfolio(tmp_path)


def test_renamed_adapters_do_not_lose_their_start_in_silence(tmp_path, peft, base):
    trained(peft, base, **PISSA).save_pretrained(tmp_path / "m")
    (tmp_path / "m/adapter_model.safetensors").rename(tmp_path / "m/best.safetensors")
    with pytest.raises(InputError, match=r"rename this adapter_model\.safetensors"):
        portfolio(tmp_path, row("m", file="m/best.safetensors", lora_alpha=5))


@WEIGHTS
@pytest.mark.parametrize(
    "settings",
    [
        {"bias": "all"},
        {**DORA, "target_modules": "all-linear"},
        {**PISSA, "layers_to_transform": 1},
    ],
    ids=["biases", "all-linear", "one-layer"],
)
def test_a_transformer_with_the_head_that_its_task_adds(tmp_path, peft, hub, settings, weights):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.RobertaConfig(num_hidden_layers=2, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    base = transformers.RobertaForSequenceClassification(config)
    base.save_pretrained(hub("acme/roberta"))
    usual = {"target_modules": ["query", "value"], "modules_to_save": None, "task_type": "SEQ_CLS"}
    modules = [trained(peft, base, **usual | settings) for _ in range(2)]
    for module in modules:
        module.peft_config["default"].base_model_name_or_path = "acme/roberta"
    models = saved(tmp_path, modules, row("spare"), parent="", activation="")
    assert_ships_as_trained(peft, base, modules, weights, models, torch.randint(2, 9, (5, 7)))
