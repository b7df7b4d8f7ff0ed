import copy

import pytest
import torch
from helpers import account, arrays, assert_runs_as, portfolio, row, sgd_row
from torch import nn

from dpmerge import InputError, Merge, export, verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
X = torch.randn(20, 6, generator=torch.Generator().manual_seed(0))
BASE = {"name": "base", "file": "base.pt", "public_only": "yes", "activation": "tanh"}


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))
    torch.save(module.state_dict(), tmp_path / "base.pt")
    return module


def adapted(peft, base, rank, alpha, targets=("0", "2"), head="4", **more):
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=list(targets), modules_to_save=[head], **more
    )
    module = peft.get_peft_model(copy.deepcopy(base), config)
    for parameter in module.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, 0, 0.3)
    return module


def average(modules, weights):
    """peft folds each update into the base. The average of those is the right answer."""
    folded = [copy.deepcopy(module).merge_and_unload() for module in modules]
    states = [module.state_dict() for module in folded]
    folded[0].load_state_dict(
        {k: sum(w * s[k] for w, s in zip(weights, states, strict=True)) for k in states[0]}
    )
    return folded[0]


def test_whole_checkpoints_average_their_updates_and_load_strictly(tmp_path, peft, base):
    modules = [adapted(peft, base, 2, alpha) for alpha in (4, 3)]
    for at, module in enumerate(modules):
        torch.save(module.state_dict(), tmp_path / f"{at}.pt")
    rows = [sgd_row(f"m{at}", file=f"{at}.pt", activation="tanh") for at in (0, 1)]
    with pytest.raises(InputError, match="lora_alpha"):
        account(portfolio(tmp_path, *rows))
    models = portfolio(tmp_path, {**rows[0], "lora_alpha": 4}, {**rows[1], "lora_alpha": 3})
    expected = average(modules, [0.7, 0.3])
    assert_runs_as(expected, models, arrays(tmp_path, X), X, [0.7, 0.3])
    assert "LoRA" in account(models).stepwise.note
    export(models, Merge("lc", [0.7, 0.3]), tmp_path / "out")
    modules[0].load_state_dict(torch.load(tmp_path / "out/public/model.pt"), strict=True)
    torch.testing.assert_close(modules[0](X), expected(X))


@pytest.mark.parametrize("weights", [[0.7, 0.3], [0, 1]])
def test_adapters_of_two_ranks_ship_as_one_that_peft_loads(tmp_path, peft, base, weights):
    modules = [adapted(peft, base, 2, 4), adapted(peft, base, 4, 3, use_rslora=True)]
    rows = []
    for at, module in enumerate(modules):
        module.save_pretrained(tmp_path / str(at))
        rows.append(
            row(str(at), file=f"{at}/adapter_model.safetensors", parent="base", activation="tanh")
        )
    models, expected = portfolio(tmp_path, *rows, BASE), average(modules, weights)
    assert_runs_as(expected, models, arrays(tmp_path, X), X, [*weights, 0])
    export(models, Merge("lc", [*weights, 0]), tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "out/public")
    torch.testing.assert_close(loaded(X), expected(X))
    assert verify(tmp_path / "out").ok
    (tmp_path / "out/public/adapter_config.json").write_text("{}")
    assert not verify(tmp_path / "out").ok


def test_adapters_find_their_hugging_face_base_by_their_config(tmp_path, peft, hub):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9,
        n_embd=8,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
        initializer_range=0.3,
    )
    base = transformers.GPT2ForSequenceClassification(config)
    base.transformer.save_pretrained(hub("acme/gpt"))
    modules = [
        adapted(peft, base, 2, 4, ["c_attn", "c_proj"], "score", fan_in_fan_out=True)
        for _ in range(2)
    ]
    for at, module in enumerate(modules):
        module.peft_config["default"].base_model_name_or_path = "acme/gpt"
        module.save_pretrained(tmp_path / str(at), save_embedding_layers=False)
    models = portfolio(
        tmp_path, *(row(str(at), file=f"{at}/adapter_model.safetensors") for at in (0, 1))
    )
    ids = torch.randint(1, 9, (5, 7))
    assert_runs_as(average(modules, [0.5, 0.5]), models, arrays(tmp_path, ids), ids)


def test_heads_on_a_frozen_base(tmp_path, base):
    heads = [nn.Linear(5, 2) for _ in range(2)]
    for at, head in enumerate(heads):
        torch.save(head.state_dict(prefix="4."), tmp_path / f"{at}.pt")
    rows = [sgd_row(str(at), file=f"{at}.pt", parent="base", activation="tanh") for at in (0, 1)]
    models = portfolio(tmp_path, *rows, BASE)
    base[4].load_state_dict(
        {k: (v + heads[1].state_dict()[k]) / 2 for k, v in heads[0].state_dict().items()}
    )
    assert_runs_as(base, models, arrays(tmp_path, X), X, [1, 1, 0])
    result = account(models, "lc", [1, 1, 0])
    assert result.stepwise.epsilon < result.certified.epsilon
