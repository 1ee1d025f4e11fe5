"""What is particular to each baseline, against values worked by hand or by another library."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from sklearn.linear_model import Ridge
from torch.utils.data import default_collate
from transformers import Dinov2Model, TrainerCallback, ViTModel, get_scheduler

from nhlora_hf import ContinualArguments, NHLoraError, begin_task
from nhlora_hf.bench.baselines.cl_lora import importance
from nhlora_hf.bench.baselines.frozen import RIDGES, Bottleneck, RidgeHead, best_ridge
from nhlora_hf.bench.baselines.prompts import Components
from nhlora_hf.bench.heads import ClassMeans, TaskHead, TrainedTask
from nhlora_hf.bench.method import Inputs
from nhlora_hf.cli.grid import read_grid
from tests.support import tiny
from tests.support.processes import ROOT

close = torch.testing.assert_close


def teach(head, tokens, labels, rows):
    head.add_classes(sum(row >= len(head.weight) for row in rows))
    head.learn(TrainedTask(torch.tensor(rows), torch.as_tensor(labels), torch.as_tensor(tokens), None))


def inputs_of(method):
    return method.unpack(method.prefix(tiny.pixels()))


def two_tasks(method, folder, **arguments):
    """The tensors after each."""
    trainer, states = tiny.trainer(method, folder, **arguments), []
    for task in tiny.stream()[:2]:
        trainer.train_task(task)
        states.append({key: tensor.clone() for key, tensor in method.tensors().items()})
    return states


def test_simplecil_takes_the_mean_before_it_normalises():
    head = ClassMeans(2)
    teach(head, [[6.0, 0.0], [0.0, 1.0]], [0, 1], [0, 1])
    teach(head, [[0.0, 8.0]], [0], [0])
    close(head.weight, torch.tensor([[3.0, 4.0], [0.0, 1.0]]))
    close(head(torch.tensor([[2.0, 0.0]])), 16 * torch.tensor([[0.6, 0.0]]))


def test_ranpac_solves_the_ridge_problem_of_all_tasks(monkeypatch):
    monkeypatch.setattr("nhlora_hf.bench.baselines.frozen.RIDGES", [10.0])
    torch.manual_seed(0)
    head, tokens, labels = RidgeHead(5, 30), torch.randn(40, 5), torch.arange(40) // 10
    teach(head, tokens[:20], labels[:20], [0, 1])
    teach(head, tokens[20:], labels[20:] - 2, [2, 3])
    features = (tokens @ head.projection).clamp_min(0)
    expected = Ridge(10, fit_intercept=False).fit(features, F.one_hot(labels)).predict(features)
    close(head(tokens), torch.tensor(expected).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [10, 60], ids=["fewer features than images", "more"])
def test_ranpac_picks_the_ridge_that_scikit_learn_would(width):
    torch.manual_seed(0)
    features = torch.randn(50, width).double()
    targets = features[:, :3] + torch.randn(50, 3)
    fits = [Ridge(ridge, fit_intercept=False).fit(features[:40], targets[:40]) for ridge in RIDGES]
    errors = [((fit.predict(features[40:]) - targets[40:].numpy()) ** 2).sum() for fit in fits]
    assert RIDGES[0] < best_ridge(features, targets) == RIDGES[errors.index(min(errors))] < RIDGES[-1]


def test_ranpac_scales_its_bottleneck_and_trains_it_on_task_1_only(tmp_path):
    adapter = Bottleneck(2, 1, 0.1).requires_grad_(False)
    adapter.down.weight[:], adapter.up.weight[:] = torch.tensor([[1.0, -1.0]]), torch.tensor([[2.0], [3.0]])
    close(adapter(torch.tensor([[3.0, 1.0], [1.0, 3.0]])), torch.tensor([[0.4, 0.6], [0.0, 0.0]]))
    first, second = two_tasks(tiny.method("ranpac"), tmp_path)
    assert first["adapters.1.up.weight"].any()
    assert tiny.differing(first, second) == ["head.memory.gram", "head.memory.sums", "head.weight"]


def test_l2p_lets_each_image_pick_its_keys_and_rewards_their_similarity():
    method = tiny.method("l2p", pool_size=3, top_k=2)
    method.keys.copy_(5 * torch.eye(3, 32))
    query = F.pad(torch.tensor([[4.0, 3.0, 0.0], [0.0, 5.0, 12.0]]), (0, 29))
    assert method.choose(query)[1].tolist() == [[0, 1], [2, 1]]
    method.objective = TaskHead(torch.zeros(2, 32), torch.zeros(2))
    losses = method.losses(Inputs(inputs_of(method).tokens[:2], query, None), torch.tensor([0, 1]))
    assert losses["keys"].item() == pytest.approx(-0.1 * (7 / 5 + 17 / 13) / 2)
    assert losses["classification"].item() == pytest.approx(math.log(2))


def test_l2p_reads_the_mean_of_the_prompts_outputs():
    method = tiny.method("l2p", top_k=2)
    inputs, base = inputs_of(method), method.base
    close(inputs.query, base(tiny.pixels()).last_hidden_state[:, 0], atol=1e-4, rtol=0)
    for chosen, tokens, token in zip(method.choose(inputs.query)[1], inputs.tokens, method.token(inputs), strict=True):
        tokens = torch.cat([*method.prompts[chosen], tokens])[None]
        for layer in base.layers:
            tokens = layer(tokens)
        close(token, base.layernorm(tokens)[0, :4].mean(dim=0), atol=1e-4, rtol=0)


def dense_l2p_loss(method, weights, pixels, labels, rows):
    """One image at a time through stock blocks, with the class token first and a masked head over all classes."""
    base, losses = method.base, []
    for image, label in zip(pixels[:, None], labels, strict=True):
        cosines = F.cosine_similarity(weights["keys"], base(image).last_hidden_state[:, 0])
        chosen = cosines.argsort(descending=True)[:2]
        embedded = base.embeddings(image)[0]
        tokens = torch.cat([embedded[:1], *weights["prompts"][chosen], embedded[1:]])[None]
        for block in method.backbone.blocks:
            tokens = block(tokens)
        logits = weights["head.weight"] @ base.layernorm(tokens)[0, 1:5].mean(dim=0) + weights["head.bias"]
        losses.append(logits[rows].logsumexp(dim=0) - logits[label] - 0.1 * cosines[chosen].sum())
    return torch.stack(losses).mean()


@pytest.mark.parametrize("kind", [ViTModel, Dinov2Model])
def test_l2p_trains_two_tasks_as_a_plain_loop_does(kind, tmp_path):
    method = tiny.method("l2p", tiny.backbone(kind), top_k=2)
    weights = {"head.weight": torch.zeros(4, 32), "head.bias": torch.zeros(4)}

    class KeepTheStart(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            for name in ("prompts", "keys"):
                weights.setdefault(name, getattr(method, name).detach().clone())

    # Adam would magnify the rounding errors of gradients near zero. Momentum also shows that each task starts afresh.
    steps = {"optim": "sgd", "optim_args": "momentum=0.5", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    trainer = tiny.trainer(method, tmp_path, [KeepTheStart()], num_train_epochs=3, **steps)
    for rows, classes in [([0, 1], ["red 0", "blue 0"]), ([2, 3], ["green 0", "grey 0"])]:
        trainer.train_task(tiny.task(classes, count=2, tested=0))
        pictures = [image for name in classes for image in tiny.images(name, 2)]
        pixels = tiny.processor()(pictures, return_tensors="pt")["pixel_values"]
        labels = [method.classes.index(name) for name in classes for _ in range(2)]
        optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights.values()], lr=0.1, momentum=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            dense_l2p_loss(method, weights, pixels, labels, rows).backward()
            optimizer.step()
    close(method.tensors(), weights, atol=1e-5, rtol=0)


def test_coda_weights_components_by_cosine_without_a_softmax():
    pool = Components(2, 1)
    pool.keys.append(torch.tensor([[2.0, 0.0], [0.0, -1.0]]))
    pool.attention.append(torch.tensor([[3.0, 2.0], [0.0, 1.0]]))
    pool.prompts.append(torch.tensor([[10.0, 0, 0, 10], [1, 1, 1, 1]]))
    # The query becomes (3, 4) and (0, 2), so the weights are 0.6 and -1.
    close(pool(torch.tensor([[1.0, 2.0]])), torch.tensor([[[[5.0, -1.0]], [[-1.0, 5.0]]]]))


def test_coda_adds_its_prefixes_after_the_projections():
    method = tiny.method("coda_prompt", tasks=1, prompted_blocks=1)
    method.admit(["a"])
    method.pools[0].prompts[0].mul_(30)
    inputs, block = inputs_of(method), method.base.layers[0]
    attention, normed, prefixes = block.attention, block.layernorm_before(inputs.tokens), method.pools[0](inputs.query)
    keys = torch.cat([prefixes[:, 0], attention.k_proj(normed)], dim=1)
    values = torch.cat([prefixes[:, 1], attention.v_proj(normed)], dim=1)
    heads = zip(*(part.chunk(2, dim=2) for part in (attention.q_proj(normed), keys, values)), strict=True)
    tokens = inputs.tokens + attention.o_proj(torch.cat([(q @ k.mT / 4).softmax(2) @ v for q, k, v in heads], dim=2))
    tokens = tokens + block.mlp(block.layernorm_after(tokens))
    close(method.token(inputs), method.backbone.class_token(tokens, 1), atol=1e-4, rtol=0)


def test_coda_freezes_old_components_and_starts_new_ones_orthonormal(tmp_path):
    method = tiny.method("coda_prompt", tasks=3)
    first, second = two_tasks(method, tmp_path, weight_decay=0.1)
    assert [key for key in tiny.differing(first, second) if key.endswith(".0")] == []
    method.admit(["new"])
    *earlier, new = method.pools[0].keys
    close(new @ torch.cat([new, *earlier]).T, torch.eye(4, 12), atol=1e-5, rtol=0)
    with pytest.raises(NHLoraError, match="set its option `tasks`"):
        two_tasks(tiny.method("coda_prompt"), tmp_path / "unknown")


def test_cl_lora_trains_the_shared_up_projection_and_the_newest_adapter(tmp_path):
    first, second = two_tasks(tiny.method("cl_lora"), tmp_path, weight_decay=0.1)
    changed = [key for key in tiny.differing(first, second) if not key.startswith(("head", "owners", "specific.1"))]
    assert changed == ["shared.up"]
    close(second["shared.down"] @ second["shared.down"].mT, torch.eye(2).expand(1, 2, 2, 2), atol=1e-5, rtol=0)


def test_cl_lora_scores_each_class_under_its_own_adapter(tmp_path):
    method = tiny.method("cl_lora")
    two_tasks(method, tmp_path, learning_rate=0.02)
    logits, inputs = tiny.logits(method), inputs_of(method)
    close(logits[:, 4:], method.head(method.token(inputs))[:, 4:])
    assert not torch.allclose(logits[:, :4], method.head(method.token(inputs))[:, :4], atol=0.01)
    del method.specific[1]
    close(logits[:, :4], method.head(method.token(inputs))[:, :4])


def test_cl_lora_reweights_the_distillation_gradient_by_the_old_rows():
    close(importance(torch.tensor([[3.0, 4.0], [0.0, 1.0], [0.0, 0.0]])), torch.tensor([[2.5], [0.5], [0.0]]))
    method = tiny.method("cl_lora")
    method.admit(["a"])
    method.log.append({})
    old = method.shared.up.normal_(0, 0.3).clone()
    method.admit(["b", "c"])
    method.objective, inputs = TaskHead(torch.randn(2, 32), None), inputs_of(method)

    def logits(up):
        """With the update merged into the stock block."""
        block, changes = method.base.layers[0], up[0] @ method.shared.down[0]
        names = [f"attention.{role}_proj.weight" for role in "qv"]
        merged = {name: block.get_parameter(name) + change for name, change in zip(names, changes, strict=True)}
        return (
            method.objective(method.base.layernorm(torch.func.functional_call(block, merged, inputs.tokens))[:, 0]) / 2
        )

    up = method.shared.up.add_(0.1 * torch.randn_like(old)).requires_grad_()
    loss = 5 * F.kl_div(logits(up).log_softmax(1), logits(old).detach().softmax(1), reduction="batchmean")
    close(method.separate_step(inputs)[up], torch.autograd.grad(loss, up)[0] * importance(old), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("simplified", "expected"), [(False, (0.6 + 0.8) / 2), (True, 0.6 + 0.8)])
def test_cl_lora_averages_the_overlap_of_its_block_weights(simplified, expected):
    method = tiny.method("cl_lora", simplified=simplified)
    for name, weights in zip("abc", [[3.0, 4.0], [-4.0, 3.0], [2.0, 0.0]], strict=True):
        method.admit([name])
        method.specific[-1].weights.zero_().view(-1)[:2] = torch.tensor(weights)
    method.objective = TaskHead(torch.ones(1, 32), None)
    overlap = method.losses(inputs_of(method), torch.zeros(8).long())["orthogonality"]
    assert overlap.item() == pytest.approx(expected * 1e-4)


def test_cl_lora_starts_a_task_orthonormal_and_weights_q_and_v_apart():
    method = tiny.method("cl_lora")
    method.admit(["a"])
    (own,) = method.specific
    close(own.down @ own.down.mT, torch.eye(2).expand(2, 2, 2, 2), atol=1e-5, rtol=0)
    own.weights[1], own.down[:], own.up[:] = torch.tensor([3.0, 5.0]), 1, 1
    changes = [own.project(1, role, torch.ones(32), torch.zeros(32))[0].item() for role in "qkv"]
    assert changes == [3 * 64, 0, 5 * 64]


@pytest.mark.parametrize("name", ["cl_lora", "ranpac"])
def test_the_authors_head_starts_at_random_and_learns_its_scale_from_one(name):
    lesson = begin_task(method := tiny.method(name, training_head="random"), tiny.stream()[0], tiny.processor())
    head = method.objective
    assert head.weight.abs().max() <= 32**-0.5 and head(5 * head.weight).diagonal().tolist() == pytest.approx([1] * 4)
    optimizer = lesson.optimizer(0.1)
    lesson.loss(method, default_collate([lesson.dataset[0]])).backward()
    optimizer.step()
    assert abs(head.scale.item() - 1) == pytest.approx(0.1, abs=1e-3)


def test_ranpac_drops_units_only_while_its_adapter_learns():
    torch.manual_seed(0)
    adapter, tokens = Bottleneck(1, 1, 1.0, 0.2), torch.ones(2000, 1)
    adapter.down.weight.data[:], adapter.up.weight.data[:] = 1, 1
    assert adapter(tokens).unique().tolist() == [0, 1.25] and 300 < (adapter(tokens) == 0).sum() < 500
    assert (adapter.eval()(tokens) == 1).all() and (adapter.train().requires_grad_(False)(tokens) == 1).all()
    assert tiny.method("ranpac").adapters["1"].dropout == 0.1


def test_a_run_from_before_an_option_goes_on_as_it_began_unless_told_otherwise(tmp_path):
    first, second, _ = tiny.stream()
    tiny.trainer(tiny.method("ranpac", adapter_dropout=0.0), tmp_path).train_task(first)
    results = json.loads((tmp_path / "results.json").read_text())
    del results["config"]["method_args"]["adapter_dropout"]
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(NHLoraError, match=r"adapter_dropout was 0\.0 and is now 0\.1"):
        tiny.trainer(tiny.method("ranpac", adapter_dropout=0.1), tmp_path, resume=True).train_task(second)
    resumed = tiny.trainer(tiny.method("ranpac"), tmp_path, resume=True).train_task(second)
    assert resumed["config"]["method_args"]["adapter_dropout"] == 0


def test_the_papers_grid_gives_coda_a_quarter_cosine():
    cells = read_grid(ROOT / "configs/grids/section10.yaml", [], {})
    keys = next(cell for name, cell in cells.items() if "coda_prompt" in name).given(ContinualArguments)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedule = get_scheduler(keys["lr_scheduler_type"], optimizer, 0, 100, keys["lr_scheduler_kwargs"])
    steps = [0, 50, 100]
    assert list(map(schedule.lr_lambdas[0], steps)) == pytest.approx(
        [math.cos(0.99 * math.pi * n / 200) for n in steps]
    )


def test_cl_lora_distils_in_a_step_of_its_own(tmp_path):
    class Steps(TrainerCallback):
        def on_train_end(self, args, state, control, optimizer, **kwargs):
            counts.append(sorted({int(entry["step"]) for entry in optimizer.state.values()}))

    counts = []
    two_tasks(tiny.method("cl_lora"), tmp_path, callbacks=[Steps()])
    assert counts == [[6], [6, 12]]


def test_lora_is_pefts_and_its_loss_leaves_old_rows_alone(tmp_path):
    method = tiny.method("lora")
    first, second = two_tasks(method, tmp_path)
    assert torch.equal(first["head.weight"], second["head.weight"][:4])
    config = LoraConfig(r=2, lora_alpha=2, target_modules=r"layers\.[12]\..*(q_proj|v_proj|fc1|fc2)")
    stock = get_peft_model(tiny.backbone(), config)
    stock.base_model.model.load_state_dict(method.base.state_dict())
    token = stock.merge_and_unload()(tiny.pixels()).last_hidden_state[:, 0]
    close(tiny.logits(method), 16 * F.normalize(token) @ F.normalize(second["head.weight"]).T, atol=1e-3, rtol=0)
    # Two blocks; q and v are 32 x 32, and the MLP's two layers 32 x 64.
    assert sum(tensor.numel() for tensor in method.trainable()) == 2 * 2 * (2 * 64 + 2 * 96)


def test_joint_is_lora_on_one_task_of_everything(tmp_path):
    joint, lora = tiny.method("joint", margin=0.0), tiny.method("lora")
    trainer = tiny.trainer(joint, tmp_path / "joint")
    (task,) = trainer.train_stream([tiny.task(tiny.names("blue")), tiny.task(tiny.names("red"))])["tasks"]
    tiny.trainer(lora, tmp_path / "lora").train_task(tiny.task(tiny.names("blue") + tiny.names("red")))
    assert (task["images"], task["test_images"]) == (96, 40)
    assert not tiny.differing(joint.tensors(), lora.tensors())
    with pytest.raises(NHLoraError, match="everything at once"):
        trainer.train_task(tiny.task(tiny.names("green")))


def test_the_calibrated_heads_statistics_follow_the_drift(tmp_path):
    errors = {}
    for follows in (True, False):
        method = tiny.method("lora", head="calibrated")
        method.drifts, classes = follows, tiny.names("red", 8)
        tasks = [tiny.task(classes[:4], 30, 0), tiny.task(classes[4:], 30, 0)]
        tiny.trainer(method, tmp_path / str(follows), learning_rate=0.01).train_stream(tasks)
        pixels = tiny.processor()(list(tiny.dataset(classes[:4], 30)["image"]), return_tensors="pt")["pixel_values"]
        fresh = F.normalize(method.token(method.unpack(method.prefix(pixels)))).view(4, 30, -1).mean(dim=1)
        errors[follows] = (method.calibrated.statistics.means[:4, :32] - fresh).norm()
    assert errors[True] < 0.7 * errors[False]


def test_joint_has_nhloras_margin(tmp_path):
    models = [tiny.method("joint"), tiny.method("joint", margin=0.0)]
    for number, model in enumerate(models):
        tiny.trainer(model, tmp_path / str(number)).train_stream(tiny.stream()[:1])
    assert tiny.differing(*(model.tensors() for model in models))
    assert models[0].options.margin == tiny.NHLoraConfig().margin
