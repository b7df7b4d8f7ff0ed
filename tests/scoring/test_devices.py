"""Scoring on another device. Without a GPU, `meta` shows any tensor that stays behind."""

import copy
from dataclasses import replace

import pytest
import torch
from helpers import account, arrays, portfolio, row, save
from language import gpt2, llama, saved, write_texts
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dpmerge
from dpmerge import InputError
from dpmerge_core.common import devices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
SWITCHES = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn


class Scaled(nn.Module):
    """With a frozen layer and a buffer that no checkpoint holds."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.head = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 2)
        self.register_buffer("scale", torch.arange(6.0), persistent=False)

    def forward(self, x):
        return self.head(self.base(x * self.scale))


def cnn(folder, hub):
    layers = "Conv2d, ReLU, Flatten, Linear"
    for seed, name in enumerate("ab"):
        chain = lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 2))  # noqa: E731
        save(folder / f"{name}.pt", chain, seed)
    rows = (row(n, file=f"{n}.pt", layers=layers, input_mean=0.5) for n in "ab")
    return portfolio(folder, *rows), arrays(folder, torch.rand(20, 3, 4, 4)).file


def own_module(folder, hub):
    for name in "ab":
        torch.save(
            {"head.weight": torch.randn(2, 6), "head.bias": torch.randn(2)}, folder / f"{name}.pt"
        )
    portfolio(folder, *(row(n, file=f"{n}.pt") for n in "ab"))
    return dpmerge.load_portfolio(folder, model=Scaled), arrays(folder, torch.rand(20, 6)).file


def whole_llamas(folder, hub):
    for seed, name in enumerate("ab"):
        saved(llama(seed), folder / name)
    return portfolio(folder, *(row(n, file=n) for n in "ab")), write_texts(folder)


def adapters(folder, hub):
    peft, base = pytest.importorskip("peft"), saved(gpt2(0), hub("acme/tiny"))
    for name in "ab":
        module = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(init_lora_weights=False))
        module.peft_config["default"].base_model_name_or_path = "acme/tiny"
        module.save_pretrained(folder / name, save_embedding_layers=False)
    return portfolio(folder, *(row(n, file=n) for n in "ab")), write_texts(folder)


KINDS = [cnn, own_module, whole_llamas, adapters]


class AsAGpu(TorchDispatchMode):
    """Refuses to mix devices, as CUDA does. What is read back from `meta` is a constant."""

    def __init__(self):
        super().__init__()
        self.precisions, self.sent = set(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        tensors = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        if name == "_to_copy" and str(kwargs.get("device")) == "meta":
            self.sent.append(args[0].shape)
        if any(t.is_meta for t in tensors):
            if name == "_to_copy" and str(kwargs.get("device")) == "cpu":
                return torch.full(args[0].shape, 2.0)
            if name == "_local_scalar_dense":
                return False
            assert all(t.is_meta or not t.ndim for t in tensors), f"{name} mixes devices"
            if name in ("mm", "addmm", "convolution"):
                self.precisions |= {switch.fp32_precision for switch in SWITCHES}
        return function(*args, **kwargs)


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_stays_behind_and_tf32_is_off(tmp_path, hub, kind):
    models, file = kind(tmp_path, hub)
    data = replace(dpmerge.load_validation(file), device="meta", origin=None)
    before = [switch.fp32_precision for switch in SWITCHES]
    with AsAGpu() as gpu:
        found = account(models, validation=data)
    assert found.score and not found.scorer.unscored(), found.accuracy_note
    assert gpu.precisions == {"ieee"}
    assert [switch.fp32_precision for switch in SWITCHES] == before
    assert kind is not adapters or gpu.sent.count((257, 8)) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no CUDA device")
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_gives_the_cpus_outputs(tmp_path, hub, monkeypatch, kind):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    models, file = kind(tmp_path, hub)
    here, there = (
        account(models, validation=dpmerge.load_validation(file, device=device))
        .scorer.predictions(models.models, (0.5, 0.5))
        .outputs
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(there, here, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("device", ["cuda:99", "meta", "gpu", "cuda:-1"])
def test_an_absent_device_is_refused(tmp_path, cli, device):
    _, file = cnn(tmp_path, None)
    with pytest.raises(InputError, match="finds only cpu"):
        dpmerge.load_validation(file, device=device)
    for command in (("solve", tmp_path, "--epsilon", "1"), ("app",)):
        status, _, error = cli(*command, "--device", device)
        assert status and f"device is '{device}'" in error


def test_a_present_device_reaches_the_validation_data(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    data = dpmerge.load_validation(write_texts(tmp_path), device="CUDA:1")
    assert data.device == data.origin.device == "cuda:1"
    with pytest.raises(InputError, match="cuda:1"):
        devices.checked("cuda:2")


def test_a_full_device_is_explained(tmp_path):
    class Full(nn.Linear):
        def forward(self, x):
            raise torch.OutOfMemoryError

    save(tmp_path / "a.pt", lambda: nn.Linear(6, 2))
    portfolio(tmp_path, row("a", file="a.pt"))
    models = dpmerge.load_portfolio(tmp_path, model=lambda: Full(6, 2))
    with pytest.raises(InputError, match="too little free memory"):
        account(models, validation=arrays(tmp_path, torch.rand(4, 6)))
