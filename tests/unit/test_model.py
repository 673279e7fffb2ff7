import dataclasses
import json
import pickle

import pytest
import reference
import torch
import torch.nn.functional as F
import transformers
from conftest import CONFIGS
from harness import ROOT
from matching import assert_matches_transformers
from samples import assert_near, backward, padded_rows
from torch.utils.flop_counter import FlopCounterMode

from codistill import ops
from codistill.errors import InputError
from codistill.losses import Divergence, Term, dense, head_loss
from codistill.metrics.peaks import peak_flops
from codistill.models.batch import Batch, Shape
from codistill.models.build import build_meta_model, build_model
from codistill.models.config import parse_config, read_config
from codistill.models.families import TaskShape
from codistill.models.flops import training_flops
from codistill.ops.cpu import matmul as products
from codistill.ops.cpu.dropout import dropout, keep_mask
from codistill.ops.cpu.ops import CpuOps
from codistill.ops.cuda.ops import CudaOps
from codistill.ops.reference import Heads, Ops


@pytest.mark.parametrize(
    "values",
    [
        CONFIGS["classic"],
        CONFIGS["classic"] | {"tie_word_embeddings": False, "hidden_act": "swish"},
        CONFIGS["modern"],
        CONFIGS["modern"] | {"tie_word_embeddings": False, "decoder_bias": False},
        CONFIGS["modern"]
        | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
        | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_rope_theta": 50},
    ],
)
def test_small_models_match_transformers(values):
    torch.manual_seed(0)
    ours = build_model(parse_config(values | {"vocab_size": 101}, "test")).eval()
    for parameter in ours.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs = reference.transformers_model(ours.config, ours.state_dict())
    assert_matches_transformers(ours, theirs, padded_rows(101))


@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_recomputed_activations_give_the_same_gradients_under_dropout(kind):
    rates = {"attention_dropout": 0.2, "mlp_dropout": 0.2, "embedding_dropout": 0.2}
    config = parse_config(CONFIGS[kind] | rates | {"vocab_size": 101}, "test")
    gradients = []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = build_model(config)
        model.checkpoint_activations = recompute
        backward(model, Batch.pack(*padded_rows(101)))
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("exact", "hidden_dropout_prob"),
        ("exact", "attention_probs_dropout_prob"),
        ("modern", "attention_dropout"),
        ("modern", "mlp_dropout"),
        ("modern", "embedding_dropout"),
    ],
)
def test_every_dropout_of_a_config_is_honoured(kind, key):
    batch = Batch.pack(*padded_rows(101))
    for rate in (0, 0.3):
        model = build_model(parse_config(CONFIGS[kind] | {"vocab_size": 101, key: rate}, "test"))
        training, plain = dense(model(batch)["mlm"]), dense(model.eval()(batch)["mlm"])
        assert torch.allclose(training, plain, atol=1e-5) == (rate == 0)


def test_dropout_has_the_right_rate_mean_and_gradient():
    torch.manual_seed(0)
    x = torch.ones(100_001, 4, requires_grad=True)
    y = dropout(x, 0.1)
    y.sum().backward()
    assert (y == 0).float().mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.004)
    assert y.mean().item() == pytest.approx(1, abs=0.003)
    assert ((y[:, 0] == 0) & (y[:, 1] == 0)).float().mean().item() == pytest.approx(0.01, abs=0.002)
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("window", [None, 2])
def test_attention_with_dropout_matches_its_equation(window):
    batch = Batch.pack(*padded_rows(101, lengths=(7, 7)))
    qkv = torch.randn(14, 3, 2, 4, requires_grad=True)
    torch.manual_seed(1)
    ours = CpuOps().attend(qkv, Heads(2, window, 0.25), batch).flatten(1)
    torch.manual_seed(1)
    mask = keep_mask(torch.Size((2, 2, 7, 7)), 0.25)
    query, key, value = qkv.view(2, 7, 3, 2, 4).permute(2, 0, 3, 1, 4)
    far = (torch.arange(7) - torch.arange(7)[:, None]).abs() > (window or 7)
    chances = (query @ key.mT / 2).masked_fill(far, -torch.inf).softmax(-1)
    expected = ((chances * mask / 0.75) @ value).transpose(1, 2).reshape(14, 8)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, upstream) for y in (ours, expected)))


@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_the_gpus_path_is_well_formed_on_shapes_alone(monkeypatch, kind):
    monkeypatch.setitem(ops._chosen, "meta", CudaOps())
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    model = build_meta_model(parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test")).bfloat16()
    with torch.profiler.profile() as profile:
        backward(model, Batch.pack(*padded_rows(101)).to(torch.device("meta")))
    assert "aten::_flash_attention_backward" in {event.name for event in profile.events()}
    assert all(weight.grad.shape == weight.shape for weight in model.parameters())


@pytest.mark.parametrize("kind", ["exact", "modern"])
def test_the_flops_are_those_that_torch_counts(kind):
    """torch sees no attention in our kernel, so that part is counted pair by pair."""
    config = parse_config(CONFIGS[kind] | {"vocab_size": 101, "num_hidden_layers": 4}, "test")
    batch = Batch.pack(*padded_rows(101))
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        backward(build_model(config), batch)
    sequence = (batch.positions == 0).cumsum(0)
    distance = (batch.positions - batch.positions[:, None]).abs()
    seen = [
        (sequence == sequence[:, None]) & (distance <= (config.window(n) or 99)) for n in range(4)
    ]
    pairs = sum(map(torch.sum, seen[:-1])) + seen[-1][batch.outputs].sum()
    expected = counter.get_total_flops() + 12 * config.hidden_size * int(pairs)
    assert training_flops(config, batch) == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("task", [TaskShape("classes", 1), TaskShape("tags", 1)])
def test_a_taggers_flops_count_every_token_in_the_last_layer(task):
    config = parse_config(CONFIGS["classic"] | {"vocab_size": 101}, "test")
    config = dataclasses.replace(config.without_next_sentence(), task=task)
    batch = Batch.pack(*padded_rows(101))
    depths = (dataclasses.replace(config, num_hidden_layers=depth) for depth in (1, 2))
    one, two = (training_flops(each, batch) for each in depths)
    assert (two == 2 * one) == (task.kind == "tags")


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_devices_peak_is_known_by_its_whole_name(monkeypatch, name, teraflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_flops(torch.device("cuda"), "bf16") == (teraflops and teraflops * 1e12)
    assert peak_flops(torch.device("cuda"), "fp32") is None


@pytest.mark.parametrize("window", [None, 2])
def test_padded_attention_matches_the_unpadded(window):
    batch = Batch.pack(*padded_rows(101))
    qkv = torch.randn(57, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    places = torch.arange(57)
    seen = (batch.bounds[0] == batch.bounds[0, :, None]) & (
        (places - places[:, None]).abs() <= (window or 57)
    )
    unpadded = F.scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3), seen).transpose(0, 1)
    results = Ops().attend(qkv, Heads(2, window), batch), unpadded
    upstream = torch.randn_like(results[0])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y, qkv, upstream) for y in results))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("kind", ["classic", "modern"])
def test_products_by_onednn_match_transformers(monkeypatch, kind):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "SMALLEST", 1)
    switched, switch = [], products._onednn
    monkeypatch.setattr(products, "_onednn", lambda: switched.append(1) or switch())
    test_small_models_match_transformers(CONFIGS[kind])
    assert len(switched) > 10 or not products._stays_fp32()
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_by_onednn_take_any_strides(monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "SMALLEST", 1)
    x, weight, bias = torch.randn(12, 16), torch.randn(20, 16), torch.randn(20)
    for operands in [
        (x[::2, :8], weight[::2, 4:12], bias[::2]),
        (x.T, weight[:12].T, bias[:1].expand(16)),
        (x[:1].expand(5, 16), weight[:1].expand(3, 16), None),
    ]:
        torch.testing.assert_close(
            products.matmul(operands[0], operands[1].T, operands[2]), F.linear(*operands)
        )
        left, right = operands[0], operands[1].T
        torch.testing.assert_close(products.matmul(left, right), left @ right)


@pytest.mark.parametrize(("rows", "inner", "columns"), [(768, 2048, 256), (4000, 120, 256)])
def test_large_products_keep_the_precision_of_fp32(monkeypatch, rows, inner, columns):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    left, right = torch.randn(inner, rows).T, torch.randn(inner, columns)
    exact = left.double() @ right.double()
    assert_near(products.matmul(left, right).double(), exact, "product", error=1e-5)


def test_the_tied_table_is_never_copied_on_the_way_back():
    model = build_model(parse_config(CONFIGS["classic"] | {"vocab_size": 101}, "test"))
    with torch.profiler.profile(record_shapes=True) as profile:
        backward(model, Batch.pack(*padded_rows(101)))
    table = list(model.words.weight.shape)
    passes = {event.name for event in profile.events() if table in event.input_shapes}
    assert "aten::index_add_" in passes
    assert not passes & {"aten::add", "aten::add_", "aten::copy_", "aten::fill_", "aten::mul"}


@pytest.mark.parametrize("kind", ["exact", "modern"])
def test_spare_rows_change_no_loss_and_no_gradient(kind):
    model = build_model(parse_config(CONFIGS[kind] | {"vocab_size": 101}, "test"))
    batch, found = Batch.pack(*padded_rows(101)), []
    for each in batch, pickle.loads(pickle.dumps(batch.padded(Shape(20, 7, 64), 30))):
        outputs = model(each)
        terms = {head: [Term.of_labels(each.labels[head])] for head in outputs}
        targets = {head: dense(outputs[head]).flip(1) for head in outputs}
        for count in 1, 2:  # The kernel takes one target, and the general path any number.
            peers = {head: Term([targets[head]] * count, Divergence()) for head in outputs}
            loss = sum(head_loss(outputs[h], [*terms[h], peers[h]], 1.0).total for h in outputs)
            found.append(
                (loss, torch.autograd.grad(loss, [*model.parameters()], retain_graph=True))
            )
    torch.testing.assert_close(found[2:], found[:2], rtol=1e-4, atol=1e-5)


def test_presets_have_the_published_sizes():
    def millions(name):
        model = build_meta_model(read_config(ROOT / "bert" / f"{name}.json"))
        return round(sum(parameter.numel() for parameter in model.parameters()) / 1e6)

    sizes = {"tiny": 4, "mini": 11, "small": 29, "medium": 42, "base": 110, "large": 336}
    sizes |= {"modern-base": 150, "modern-large": 396}
    assert {name: millions(name) for name in sizes} == sizes


def test_a_modern_config_survives_transformers_own_spelling():
    values = CONFIGS["modern"] | {"num_hidden_layers": 5, "global_attn_every_n_layers": 2}
    ours = parse_config(values | {"global_rope_theta": 123.5}, "test")
    theirs = json.loads(transformers.ModernBertConfig(**ours.to_json()).to_json_string(False))
    del theirs["global_attn_every_n_layers"]
    assert dataclasses.asdict(parse_config(theirs, "test")) == dataclasses.asdict(ours)


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"hidden_size": 100}, "does not divide among 12"),
        ({"hidden_size": "768"}, "hidden_size must be a positive whole number"),
        ({"hidden_dropout_prob": 1}, "less than 1"),
        ({"num_hidden_layers": 1e9}, "num_hidden_layers must be at most 1,024"),
        ({"hidden_act": "gleu"}, "one of gelu"),
        ({"model_type": "gpt2"}, "'gpt2' is not a masked language model"),
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ({"model_type": "mpnet", "hidden_size": 100}, "transformers cannot build a MPNet"),
        ({"model_type": "mpnet", "num_hidden_layers": 10**9}, "must be at most 1,024"),
        ({"model_type": "perceiver"}, "PerceiverForMaskedLM is not supported"),
        ({"model_type": "distilbert", "dim": "wide"}, "dim must be a positive whole number"),
        ({"model_type": "roberta", "pad_token_id": 600}, "leaves none"),
        ({"position_embedding_type": "relative_key"}, "not supported"),
        ({"n_embd": 768}, "none of a model config's keys"),
    ],
)
def test_a_bad_config_is_named(values, phrase):
    with pytest.raises(InputError, match=f"model.json: .*{phrase}"):
        parse_config(values, "model.json")
