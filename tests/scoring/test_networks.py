"""Each architecture must give the outputs of the module that it stands in for."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    account,
    accuracy,
    arrays,
    assert_runs_as,
    codes,
    digits,
    portfolio,
    row,
    save,
    write_table,
)
from opacus.validators import ModuleValidator
from PIL import Image
from pytest import approx
from safetensors.torch import save_file
from torch import nn

from dpmerge import InputError, Merge, export, load_portfolio, load_validation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(64, 10),
    )  # fmt: skip


def test_a_small_cnns_layout_is_found_and_said_to_be_a_guess(tmp_path):
    torch.manual_seed(0)
    module, (x, y, test_x, test_y) = small_cnn(), digits()
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x.view(-1, 1, 8, 8)), y).backward()
        optimizer.step()
    save_file(module.state_dict(), tmp_path / "a.safetensors")
    models, data = (
        portfolio(tmp_path, row("a", file="a.safetensors", activation="tanh")),
        arrays(tmp_path, test_x, test_y),
    )
    assert_runs_as(module, models, data, test_x.view(-1, 1, 8, 8))
    result = account(models, validation=data)
    assert codes(result) == {"guessed_layers"}
    assert "MaxPool2d(kernel_size=2" in " ".join(result.assumptions)


def unusual_cnn():
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, (3, 5), 2, "valid", 1), nn.GroupNorm(2, 8), nn.ELU(0.2)),
        nn.AvgPool2d(3, 2, 1), nn.Dropout(), nn.Conv2d(8, 8, 3, groups=4, dilation=2, padding=2),
        nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("build", "layers", "shape"),
    [
        (unusual_cnn, str(unusual_cnn()), (3, 20, 24)),
        (
            small_cnn,
            "conv2d(padding=1), tanh, max_pool2d(2); " * 2 + "linear, log_softmax",
            (1, 8, 8),
        ),
    ],
)
def test_the_layers_column_takes_what_print_shows(tmp_path, build, layers, shape):
    module, x = save(tmp_path / "a.pt", build), torch.randn(6, *shape)
    models = portfolio(tmp_path, row("a", file="a.pt", layers=layers))
    assert_runs_as(module, models, arrays(tmp_path, x.permute(0, 2, 3, 1)), x)


@pytest.mark.parametrize(
    "layers",
    ["Linear(open('ran', 'w'))", "Attention, Linear", "Conv2d, Linear", "Conv2d(padding=99999)"],
)
def test_wrong_layers_cost_the_score_and_nothing_else(tmp_path, monkeypatch, layers):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.pt", small_cnn)
    models = portfolio(tmp_path, row("a", file="a.pt", layers=layers))
    result = account(models, validation=arrays(tmp_path, *digits()[2:]))
    assert result.certified.finite and result.accuracy is None
    assert "layers column" in result.accuracy_note
    assert not (tmp_path / "ran").exists()


def randomised(module):
    """Norm layers start as the identity, which would hide a mix-up among them."""
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5) if "bias" not in name else tensor.normal_(0, 0.1)
    return module


@pytest.mark.parametrize("kind", ["group norm", "cifar stem", "frozen", "bottleneck"])
def test_resnets_run_as_torchvisions(tmp_path, vision, kind):
    torch.manual_seed(0)
    resnet = vision.models.resnet
    module = (
        resnet.ResNet(resnet.Bottleneck, [1] * 4, 2)
        if kind == "bottleneck"
        else resnet.resnet18(num_classes=2)
    )
    if kind == "cifar stem":
        module.conv1, module.maxpool = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.Identity()
    module = randomised(module if kind == "frozen" else ModuleValidator.fix(module))
    torch.save(nn.ModuleDict({"model": module}).state_dict(), tmp_path / "a.pt")
    models, x = (
        portfolio(tmp_path, row("a", file="a.pt", frozen_batchnorm="yes")),
        torch.randn(3, 3, 40, 40),
    )
    assert_runs_as(module, models, arrays(tmp_path, x), x)


@pytest.mark.parametrize("zipped", [True, False])
def test_class_folders_are_prepared_as_torchvision_does(tmp_path, vision, zipped):
    rng, folder = np.random.default_rng(0), tmp_path / "validation"
    for at in range(6):
        (folder / ["dog", "cat"][at % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (30 + 5 * at, 41, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(
            folder / ["dog", "cat"][at % 2] / f"{at}.{['png', 'JPG'][at % 2]}"
        )
    module, t = save(tmp_path / "a.pt", unusual_cnn), vision.transforms
    steps = t.Compose(
        [t.Resize(25), t.CenterCrop(20), t.ToTensor(), t.Normalize([0.4, 0.5, 0.6], 0.25)]
    )
    images, labels = zip(*vision.datasets.ImageFolder(folder, steps), strict=True)
    data = load_validation(
        shutil.make_archive(tmp_path / "images", "zip", tmp_path, "validation")
        if zipped
        else folder
    )
    known = row("a", file="a.pt", layers=str(module))
    assert "input_scale" in account(portfolio(tmp_path, known), validation=data).accuracy_note
    known |= {
        "resize": 25,
        "center_crop": 20,
        "input_scale": 255,
        "input_mean": "0,4; 0,5; 0,6",
        "input_std": 0.25,
    }
    models = portfolio(tmp_path, known)
    assert_runs_as(module, models, data, torch.stack(images))
    assert account(models, validation=data).accuracy == approx(
        accuracy(module, torch.stack(images), torch.tensor(labels))
    )


OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm, self.head = nn.GRU(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 10)

    def forward(self, x):
        return self.head(self.norm(self.rnn(x.view(-1, 8, 8).transpose(0, 1))[1][0]))
"""


def test_the_operators_factory_runs_what_nothing_else_can(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_nets.py").write_text(OWN)
    from own_nets import Net

    def fixed():
        module = Net()
        module.norm = nn.GroupNorm(4, 4)
        return module

    module = save(tmp_path / "a.pt", fixed)
    write_table(tmp_path / "runs.csv", [row("a", file="a.pt", architecture="own_nets:Net")])
    arrays(tmp_path, *digits()[2:])
    command = ("account", tmp_path, "--method", "lc", "--weights", "1", "--json")
    without = json.loads(cli(*command)[1])
    assert without["accuracy"] is None and "--model my_models:build" in without["notes"]["accuracy"]
    assert export(load_portfolio(tmp_path), Merge("lc", [1]), tmp_path / ".out").certified.finite
    (tmp_path / "own_nets.py").write_text(
        OWN + "\ndef build():\n    net = Net()\n    net.norm = nn.GroupNorm(4, 4)\n    return net"
    )
    assert json.loads(cli(*command, "--model", "own_nets.py:build")[1])["accuracy"] == approx(
        accuracy(module)
    )
    with pytest.raises(InputError, match="--model own_nets:missing cannot be imported"):
        load_portfolio(tmp_path, model="own_nets:missing")


def test_timm_by_name_with_group_norm_and_with_a_frozen_base(tmp_path, hub, vision):
    timm = pytest.importorskip("timm")
    name, x = "test_resnet.r160_in1k", torch.randn(4, 3, 32, 32)
    data = arrays(tmp_path, x)
    module = randomised(ModuleValidator.fix(timm.create_model(name, num_classes=2)))
    torch.save(module.state_dict(), tmp_path / "a.pt")
    assert_runs_as(
        module, portfolio(tmp_path, row("a", file="a.pt", architecture=f"timm:{name}")), data, x
    )

    base = randomised(timm.create_model(name))
    save_file(base.state_dict(), tmp_path / "base.safetensors")
    base.reset_classifier(2)
    torch.save({f"fc.{k}": v for k, v in base.fc.state_dict().items()}, tmp_path / "head.pt")
    head = row("a", file="head.pt", architecture=f"timm:{name}")
    assert (
        f"hf download timm/{name}"
        in account(portfolio(tmp_path, head), validation=data).accuracy_note
    )
    shutil.copy(tmp_path / "base.safetensors", hub(f"timm/{name}") / "model.safetensors")
    assert_runs_as(base, portfolio(tmp_path, head), data, x)


def test_a_hugging_face_text_classifier_by_name(tmp_path, hub):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.BertConfig(vocab_size=8, initializer_range=0.5, **sizes)
    (tmp_path / "v.csv").write_text("id,text,label\n1,good film,a\n2,bad,b\n3,bad bad film,c\n")
    data, known = (
        load_validation(tmp_path / "v.csv"),
        row("a", file="a.pt", architecture="hf:acme/tiny"),
    )
    folder = hub("acme/tiny")
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    config.num_labels = 3
    module = save(tmp_path / "a.pt", lambda: transformers.BertForSequenceClassification(config))
    batch = tokenizer(["good film", "bad", "bad bad film"], padding=True, return_tensors="pt")
    masked = nn.Module()
    masked.forward = lambda ids: module.eval()(ids, batch["attention_mask"])
    assert_runs_as(masked, portfolio(tmp_path, known), data, batch["input_ids"])
    absent = account(
        portfolio(tmp_path, {**known, "architecture": "hf:acme/other"}), validation=data
    )
    assert "hf download acme/other" in absent.accuracy_note


def test_a_network_that_a_wrapper_holds_twice_runs_once(tmp_path):
    module, x = nn.Linear(5, 2), torch.randn(4, 5)
    torch.save(nn.ModuleDict({"model": module, "dp": module}).state_dict(), tmp_path / "a.pt")
    assert_runs_as(module, portfolio(tmp_path, row("a", file="a.pt")), arrays(tmp_path, x), x)
