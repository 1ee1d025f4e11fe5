"""What is particular to replay, EWC, LwF and DualPrompt, against values worked by hand or by a dense reference."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch.nn.utils import parameters_to_vector
from torch.utils.data import default_collate

from nhlora_hf import Classifier, NHLoraError, begin_task, end_task
from nhlora_hf.bench.baselines.replay import herd, logit_error
from nhlora_hf.bench.heads import TaskHead
from nhlora_hf.bench.method import Inputs
from tests.support import tiny

TASKS = [tiny.task(tiny.names(domain, 2), 6, tested=0) for domain in ("red", "blue", "green")]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def begin(method, task, **options):
    """Open a task, and move what trains as steps would."""
    lesson = begin_task(method, task, tiny.processor(), **options)
    generator = torch.Generator().manual_seed(len(method.log))
    for weight in (weight for weight in method.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    return lesson


def after(name, tasks, **options):
    method = tiny.method(name, **options)
    for task in tasks:
        end_task(begin(method, task))
    return method


def terms(method, lesson, indices):
    return method.task_losses(lesson, method, default_collate([lesson.dataset[index] for index in indices]))


def pixels_of(images):
    return tiny.processor()(list(images), return_tensors="pt")["pixel_values"]


def task_pixels(task):
    return pixels_of(map(task.train.image, range(len(task.train))))


def kept_pixels(method):
    return pixels_of(method.replay["images"].numpy())


def tokens(method, pixels):
    """Through transformers' own forward pass."""
    return method.base(pixels).last_hidden_state[:, 0]


def cosines(method, pixels, rows):
    return 16 * F.normalize(tokens(method, pixels)) @ F.normalize(rows).T


def divergence(student, teacher):
    """At a temperature of 2."""
    wanted = (teacher / 2).softmax(dim=1)
    return 4 * (wanted * (wanted / (student / 2).softmax(dim=1)).log()).sum(dim=1).mean()


@pytest.mark.parametrize("transform", [None, ImageOps.mirror])
def test_er_takes_one_cross_entropy_over_all_classes_on_the_batch_and_the_kept_images(transform):
    method = after("er", TASKS[:1], buffer_size=3)
    lesson = begin(method, TASKS[1], transform=transform)
    pixels = torch.cat([task_pixels(TASKS[1])[[0, 1, 11]], kept_pixels(method)])
    logits = cosines(method, pixels.flip(3) if transform else pixels, method.objective.weight)
    expected = F.cross_entropy(logits, torch.tensor([2, 2, 3, *method.replay["rows"]]))
    close(terms(method, lesson, [0, 1, 11])["classification"], expected)
    method.objective.weight.data[:] = 1
    assert terms(method, lesson, [0])["classification"].item() == pytest.approx(math.log(4))


def test_er_keeps_whole_images_of_each_class_and_says_so(base, tmp_path, caplog):
    method = tiny.method("er", images_per_class=2)
    results = tiny.trainer(method, tmp_path, max_steps=1).train_stream(TASKS)
    assert "not rehearsal-free: it keeps up to 2 images of each class" in caplog.text
    assert [task["images_kept"] for task in results["tasks"]] == [4, 8, 12]
    assert method.replay["rows"].bincount().tolist() == [2] * 6
    labels = {task.train.image(i).tobytes(): task.train.labels[i] for task in TASKS for i in range(12)}
    found = [labels.pop(image.numpy().tobytes()) for image in method.replay["images"]]
    assert found == [method.classes[row] for row in method.replay["rows"]]

    loaded = Classifier.load(tmp_path, base_model=base).model
    assert not loaded.replay and all(tensor.dtype != torch.uint8 for tensor in loaded.tensors().values())
    end_task(begin(loaded, TASKS[0]))
    assert "none is replayed" in caplog.text


def test_the_reservoir_gives_every_image_the_same_chance():
    method = after("er", TASKS[:1], buffer_size=12)
    replayed, counts = begin(method, TASKS[1]).replayed, torch.zeros(24)
    replayed.keep = lambda chosen: None
    for seed in range(400):
        object.__setattr__(replayed.settings, "seed", seed)
        method.replay["tickets"] = torch.rand(12, generator=torch.Generator().manual_seed(seed))
        counts[replayed.keep_at_random(6, None)] += 1
    assert counts.sum() == 2400 and counts.min() > 60 and counts.max() < 140


def test_a_buffer_that_cannot_be_is_refused_before_training():
    with pytest.raises(NHLoraError, match="would keep 30000 images"):
        after("er", TASKS[:1], images_per_class=15_000)
    with pytest.raises(NHLoraError, match="an exemplar of each of 4 classes"):
        after("icarl", TASKS[:2], buffer_size=3)


def test_derpp_compares_only_the_logits_that_there_were():
    logits, stored = torch.tensor([[1.0, 9, 9], [2, 5, 9]]), torch.tensor([[3.0, 0], [1, 1]])
    assert logit_error(logits, stored, torch.tensor([1, 2])) == (4 + 1 + 16) / 3


def test_derpp_holds_each_image_to_the_logits_of_the_task_that_stored_it():
    first = after("derpp", TASKS[:1], images_per_class=1)
    method = after("derpp", TASKS[:2], images_per_class=1)
    pixels = kept_pixels(method)
    stored = cosines(first, pixels[:2], first.head.weight), cosines(method, pixels[2:], method.head.weight)
    found = terms(method, begin(method, TASKS[2]), range(4))
    now = cosines(method, pixels, method.objective.weight)
    error = (now[:2, :2] - stored[0]).square().sum() + (now[2:, :4] - stored[1]).square().sum()
    close(found["logits"], 0.1 * error / 12)
    close(found["replay"], 0.5 * F.cross_entropy(now, torch.arange(4)))
    new = cosines(method, task_pixels(TASKS[2])[:4], method.objective.weight)
    close(found["classification"], F.cross_entropy(new, torch.full((4,), 4)))


def test_herding_follows_the_mean_and_not_the_nearest_images():
    # The mean is 4. After 3, the nearest is 2, but 7 brings the mean to 5; then 2 brings it to 4.
    assert herd(torch.tensor([[0.0], [2], [3], [7], [8]]), 3).tolist() == [2, 3, 1]
    assert sorted(herd(torch.ones(3, 2), 9).tolist()) == [0, 1, 2]


def test_icarl_distils_shrinks_old_classes_and_takes_their_means_afresh():
    method = after("icarl", TASKS[:1], buffer_size=8)
    before, teacher = method.replay["images"], copy.deepcopy(method)
    pixels = torch.cat([task_pixels(TASKS[1]), kept_pixels(method)])
    lesson = begin(method, TASKS[1])
    student = cosines(method, pixels, method.objective.weight)[:, :2]
    expected = divergence(student, cosines(teacher, pixels, teacher.memory.rows))
    assert expected > 0.005
    close(terms(method, lesson, range(12))["distillation"], expected)
    end_task(lesson)
    assert torch.equal(method.replay["images"][:4], before[[0, 1, 4, 5]])
    features = F.normalize(tokens(method, kept_pixels(method)))
    close(method.head.weight, features.view(4, 2, -1).mean(dim=1))
    of_class = F.normalize(tokens(method, pixels[:6]))
    close(features[4:6], of_class[herd(of_class, 2)])


def test_lwf_distils_the_old_classes_and_classifies_among_the_new():
    method = after("lwf", TASKS[:1], kd_weight=3)
    pixels = task_pixels(TASKS[1])
    old = tiny.logits(method), method(pixel_values=pixels).logits
    lesson = begin(method, TASKS[1])
    found, now = terms(method, lesson, range(12)), cosines(method, pixels, method.objective.weight)
    assert found["distillation"] > 0.005
    close(found["distillation"], 3 * divergence(now[:, :2], old[1]))
    close(found["classification"], F.cross_entropy(now[:, 2:], torch.arange(12) // 6))
    method.objective.weight.data[:] = 1
    method.memory.rows[:2] = torch.stack([token := tokens(after("lwf", TASKS[:1]), pixels)[0], -token])
    assert terms(method, lesson, [0])["distillation"].item() == pytest.approx(3 * 4 * math.log(2), rel=1e-3)
    lesson.abandon()
    assert torch.equal(tiny.logits(method), old[0])


def test_ewc_adds_up_each_images_squared_gradient_and_pulls_towards_the_last_weights():
    method, expected = tiny.method("ewc", fisher_images=12, strength=10), 0
    for task in TASKS[:2]:
        lesson = begin(method, task)
        logits = cosines(method, task_pixels(task), method.objective.weight)
        for loss in F.cross_entropy(logits, torch.arange(12) // 6, reduction="none"):
            gradient = torch.autograd.grad(loss, method.trainable(), retain_graph=True)
            expected += parameters_to_vector(gradient).square() / 12
        end_task(lesson)
    torch.testing.assert_close(method.memory.fisher, expected, atol=1e-4 * float(expected.max()), rtol=1e-2)

    lesson = begin_task(method, TASKS[2], tiny.processor())
    assert terms(method, lesson, [0])["elastic"] == 0
    method.memory.fisher[:2] = torch.tensor([2.0, 3.0])
    method.trainable()[0].data[0, :2] += torch.tensor([1.0, -2.0])
    assert terms(method, lesson, [0])["elastic"].item() == pytest.approx(10 / 2 * (2 * 1 + 3 * 4))


def test_dualprompt_picks_an_expert_by_key_but_trains_the_tasks_own():
    method = after("dualprompt", TASKS[:1], key_weight=2)
    method.admit(["new"])
    assert torch.equal(*method.experts)
    method.experts[1].add_(1)
    method.keys[0][:], method.keys[1][:] = 3 * torch.eye(2, 32)
    query = F.pad(torch.tensor([[4.0, 3.0], [5.0, 12.0]]), (0, 30))
    inputs = Inputs(method.unpack(method.prefix(tiny.pixels()[:2])).tokens, query, None)

    def dense(image, expert):
        hidden = inputs.tokens[image]
        for block, (keys, values) in zip(method.base.layers, [method.general[0], expert[0]], strict=False):
            attention, normed = block.attention, block.layernorm_before(hidden)
            keys, values = torch.cat([keys, attention.k_proj(normed)]), torch.cat([values, attention.v_proj(normed)])
            heads = zip(*(part.chunk(2, dim=1) for part in (attention.q_proj(normed), keys, values)), strict=True)
            hidden = hidden + attention.o_proj(torch.cat([(q @ k.T / 4).softmax(1) @ v for q, k, v in heads], dim=1))
            hidden = hidden + block.mlp(block.layernorm_after(hidden))
        return method.base.layernorm(method.base.layers[2](hidden[None]))[0, 0]

    close(method.token(inputs), torch.stack([dense(0, method.experts[0]), dense(1, method.experts[1])]))
    method.objective, labels = TaskHead(torch.eye(2, 32), torch.zeros(2)), torch.tensor([0, 1])
    losses, own = method.losses(inputs, labels), torch.stack([dense(image, method.experts[1]) for image in (0, 1)])
    close(losses["classification"], F.cross_entropy(own[:, :2], labels))
    assert losses["keys"].item() == pytest.approx(2 * (1 - (3 / 5 + 12 / 13) / 2))
    assert [id(weight) for weight in method.trainable()] == list(
        map(id, [method.general, method.experts[1], method.keys[1]])
    )
