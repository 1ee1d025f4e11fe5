"""`combine` against learning in turn, against statistics taken afresh, and as two stores would meet it."""

import itertools
import json
import random
import shutil
import weakref

import measure_inference
import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from nhlora_hf import Classifier, NHLoraConfig, begin_task, end_task, push
from nhlora_hf.errors import NHLoraError
from nhlora_hf.learning.state import read_state
from nhlora_hf.review.whitening import read_features
from nhlora_hf.tuner import state as stored_state
from nhlora_hf.tuner.adapter import Adapter
from tests.support import tiny
from tests.support.processes import ROOT

BY_NEED = {"layers_to_transform": [1, 2], **tiny.BY_LAYOUT}
OLD, LEFT, RIGHT = tiny.names("red"), tiny.names("red", 2, 4), tiny.names("red", 2, 6)
STATE = "continual_state.safetensors"


def teach(classifier, classes, effort="head", count=8, **options):
    """One round without a trainer, which would take most of these tests' time."""
    lesson = begin_task(
        classifier.model, tiny.task(classes, count, tested=0, **options), classifier.processor, effort=effort
    )
    if lesson.trains:
        optimizer = lesson.optimizer(5e-3)
        for batch in itertools.islice(itertools.cycle(torch.utils.data.DataLoader(lesson.dataset, 64)), 6):
            lesson.loss(classifier.model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    end_task(lesson)
    return classifier


def fresh(base, **options):
    return Classifier.create(base, config=NHLoraConfig(**BY_NEED | options))


def saved(classifier, folder):
    classifier.save(folder)
    return folder


def child(parent, folder, classes=(), effort="head", edit=None, **options):
    classifier = Classifier.load(parent)
    if classes:
        teach(classifier, classes, effort, **options)
    if edit:
        classifier.edit(**edit)
    return saved(classifier, folder)


def state(classifier):
    return read_state(Adapter(classifier.model))


def assert_same_head(found, expected):
    """The same statistics and cosines, by class. The softmax scale depends on the order of the tasks."""
    names = [Adapter(own.model).config.row_names for own in (found, expected)]
    assert sorted(names[0]) == sorted(names[1])
    parts = []
    for own, rows in zip((found, expected), names, strict=True):
        statistics, adapter = state(own).statistics, Adapter(own.model)
        order = sorted(range(len(rows)), key=lambda row: (rows[row], round(float(statistics.means[row, 0]), 4)))
        features = read_features(adapter, own.processor, tiny.images("red 0", 2, "probe") + tiny.images("blue 1", 2))
        cosines = adapter.head.cosines(features)[:, order]
        parts.append(
            [statistics.counts[order], statistics.freedom, statistics.means[order], statistics.scatter, cosines]
        )
    torch.testing.assert_close(*parts, atol=2e-3, rtol=1e-3)


def files(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(base, tmp_path_factory):
    return saved(teach(fresh(base), OLD, "full"), tmp_path_factory.mktemp("published") / "parent")


@pytest.fixture(scope="module")
def trained(parent):
    """Two siblings whose weights have parted."""
    return [child(parent, parent.with_name(name), own, "full") for name, own in [("left", LEFT), ("right", RIGHT)]]


def test_siblings_that_fit_only_the_head_equal_learning_in_turn(parent, tmp_path):
    rounds = [([*LEFT, "red 0", "red 9"], 5), ([*RIGHT, "red 0", "red 9"], 7), (tiny.names("blue", 2), 9)]
    siblings = [child(parent, tmp_path / str(count), classes, count=count) for classes, count in rounds]
    in_turn, before = Classifier.load(parent), files(parent, *siblings)
    for classes, count in rounds:
        teach(in_turn, classes, count=count)
    combined = Classifier.combine(siblings, tmp_path / "all", parent=parent)
    assert_same_head(Classifier.load(tmp_path / "all"), in_turn)
    assert combined.inspect()["images"]["red 0"] == 8 + 5 + 7 and files(parent, *siblings) == before
    ids = combined.inspect()["classes"]
    assert [ids[name] for name in OLD] == [0, 1, 2, 3] and min(ids[name] for name in LEFT + RIGHT) >= 7
    torch.testing.assert_close(*(state(own).blocks[0].slots[0].variance for own in (combined, in_turn)))


@pytest.mark.parametrize("seed", range(2))
def test_any_tree_of_rounds_and_combinations_counts_each_round_once(parent, tmp_path, seed):
    chance, pool = random.Random(seed), [*OLD, *LEFT, *RIGHT]
    rounds = {shutil.copytree(parent, tmp_path / "parent"): frozenset()}
    for step in range(8):
        folder = tmp_path / f"v{step}"
        if step in (4, 6):
            pair = chance.sample(list(rounds)[1:], 2)
            Classifier.combine(pair, folder)
            rounds[folder] = rounds[pair[0]] | rounds[pair[1]]
        else:
            start, classes = chance.choice(list(rounds)), tuple(chance.sample(pool, 2))
            rounds[child(start, folder, classes, count=3 + step)] = rounds[start] | {(classes, 3 + step)}
    in_turn = Classifier.load(parent)
    for classes, count in sorted(frozenset().union(*rounds.values())):
        teach(in_turn, classes, count=count)
    assert_same_head(Classifier.combine(list(rounds)[1:], tmp_path / "all"), in_turn)


@pytest.mark.parametrize("options", [{}, {"train_tasks": "all"}], ids=["empty slots", "no slots"])
def test_adapters_that_never_trained_combine_exactly_and_follow_one_that_did(base, tmp_path, options):
    rounds, in_turn = [OLD, LEFT, ["red 0", "blue 0"]], fresh(base, **options)
    first = saved(teach(fresh(base, **options), rounds[0]), tmp_path / "first")
    folders = [child(first, tmp_path / "second", rounds[1])]
    folders.append(saved(teach(fresh(base, **options), rounds[2], count=5), tmp_path / "stranger"))
    for classes, count in zip(rounds, (8, 8, 5), strict=True):
        teach(in_turn, classes, count=count)
    assert_same_head(Classifier.combine(folders, tmp_path / "all"), in_turn)

    sides = [child(first, tmp_path / "trained", RIGHT, "full"), folders[0]]
    pictures = [image for name in LEFT for image in tiny.images(name, 8)]
    combined = Classifier.combine(sides, tmp_path / "both", images=pictures)
    torch.testing.assert_close(combined.embed(pictures), Classifier.load(sides[0]).embed(pictures), atol=1e-3, rtol=0)
    true = read_features(Adapter(combined.model), combined.processor, pictures[:8]).mean(dim=0)
    after, before = (state(own).statistics.means[own.classes.index(LEFT[0])] for own in (combined, in_turn))
    assert (after - true).norm() < 0.7 * (before - true).norm()


def test_the_order_of_the_inputs_changes_nothing(base, trained, tmp_path):
    stranger = saved(teach(fresh(base), tiny.names("blue"), "full"), tmp_path / "blue")
    orders = [[*trained, stranger], [stranger, *trained[::-1]]]
    first, second = (Classifier.combine(own, tmp_path / str(n)) for n, own in enumerate(orders))
    assert first.classes == second.classes and not tiny.differing(*(tiny.tensors(own.model) for own in (first, second)))
    assert first.inspect()["slot_ranks"] == {"1": [16, 8], "2": [16, 8]}


def test_trained_siblings_average_their_weights_and_images_show_where_the_means_went(cli, trained, tmp_path):
    photos = tiny.write_folder(tmp_path / "photos", OLD + LEFT + RIGHT, 12, "unlabelled")
    outcome = cli("combine", *trained, "--images", photos, "--output_dir", tmp_path / "all")
    assert outcome.status == 0 and "on 96 images" in outcome.out
    combined, sides = Classifier.load(tmp_path / "all"), [Classifier.load(folder) for folder in trained]
    mean, *updates = (
        (b @ a).detach() for own in [combined, *sides] for a, b in Adapter(own.model).banks[0].slot(0)[:1]
    )
    torch.testing.assert_close(mean, sum(updates) / 2)

    def error(classifier, name):
        true = read_features(Adapter(combined.model), combined.processor, tiny.images(name, 8)).mean(dim=0)
        return float((state(classifier).statistics.means[classifier.classes.index(name)] - true).square().sum())

    stale = sum(error(side, name) for side, names in zip(sides, (LEFT, RIGHT), strict=True) for name in names)
    assert sum(error(combined, name) for name in LEFT + RIGHT) < 0.5 * stale
    blind = Classifier.combine(trained, tmp_path / "blind")
    rows = [[own.classes.index(name) for name in OLD] for own in (blind, *sides)]
    inherited, *known = (state(own).statistics.means[at] for own, at in zip((blind, *sides), rows, strict=True))
    torch.testing.assert_close(inherited, sum(known) / 2)
    sizes = [{path.name: path.stat().st_size for path in (tmp_path / own).iterdir()} for own in ("all", "blind")]
    assert abs(sizes[0][STATE] - sizes[1][STATE]) < 32 and sizes[0].keys() == sizes[1].keys()


@pytest.mark.parametrize("options", [{}, {"train_tasks": "all"}], ids=["by need", "with cores"])
def test_strangers_keep_their_own_features(base, tmp_path, options):
    domains = {domain: teach(fresh(base, **options), tiny.names(domain), "full") for domain in ("red", "blue")}
    combined = Classifier.combine([saved(own, tmp_path / name) for name, own in domains.items()], tmp_path / "both")
    for domain, own in domains.items():
        pictures = [image for name in tiny.names(domain) for image in tiny.images(name, 3, "test")]
        torch.testing.assert_close(combined.embed(pictures), own.embed(pictures), atol=1e-3, rtol=0)
        assert all(answer.label.startswith(domain) for answer in combined.predict(pictures))


def test_strangers_past_the_slot_limit_share_slots_only_with_images_or_by_force(base, tmp_path):
    folders = [
        saved(teach(fresh(base, max_slots=2), tiny.names(domain, 2), "full"), tmp_path / domain)
        for domain in ("red", "green", "blue")
    ]
    with pytest.raises(NHLoraError, match=r"out of date\. Give --images"):
        Classifier.combine(folders, tmp_path / "all")
    images = tiny.dataset([name for domain in ("red", "green", "blue") for name in tiny.names(domain, 2)], 4)
    for name, way_out in [("all", {"images": images}), ("forced", {"force": True})]:
        combined = Classifier.combine(folders, tmp_path / name, **way_out)
        assert [len(ranks) for ranks in combined.inspect()["slot_ranks"].values()] == [2, 2]
        assert len(combined.classes) == 6


def test_eight_trained_siblings_cost_little_more_than_one(parent, tmp_path):
    siblings = [child(parent, tmp_path / str(n), tiny.names("red", 2, 4 + 2 * n), "full") for n in range(8)]
    combined = Classifier.combine(siblings, tmp_path / "all", parent=parent)
    assert len(combined.classes) == 20 and tiny.logits(combined.model).isfinite().all()
    # Their ranks, at the default backbone's width and image size. Depth cancels out, but for the frozen quarter.
    operations = []
    for own in (Classifier.load(siblings[0]), combined):
        ranks = own.inspect()["slot_ranks"]["2"]
        shape = Dinov2Config(hidden_size=384, num_hidden_layers=4, num_attention_heads=6, patch_size=14)
        config = NHLoraConfig(layers_to_transform=[1, 2, 3], slot_ranks=dict.fromkeys("123", ranks))
        model = tiny.get_peft_model(Dinov2Model(shape), config)
        operations.append(measure_inference.operations(model, torch.zeros(1, 3, 224, 224)))
    assert 1 < operations[1] / operations[0] <= 1.15


EDITS = [
    ({"rename": {"red 0": "scarlet"}}, {"merge": {"red 1": "red 2"}}),
    ({"retire": ["red 3"]}, {"rename": {"red 1": "red 2", "red 2": "red 1"}}),
    ({"merge": {"red 0": "red 1"}}, {"rename": {"red 1": "crimson"}}),
]


@pytest.mark.parametrize("edits", EDITS)
def test_edits_on_either_side_are_respected(parent, tmp_path, edits):
    rounds = [LEFT, [*RIGHT, "red 0"]]
    siblings = [child(parent, tmp_path / str(n), rounds[n], edit=edits[n], count=9) for n in range(2)]
    in_turn = teach(teach(Classifier.load(parent), rounds[0], count=9), rounds[1], count=9)
    for edit in edits:
        in_turn.edit(**edit)
    assert_same_head(Classifier.combine(siblings, tmp_path / "both", parent=parent), in_turn)


def test_a_replaced_class_forgets_and_a_side_that_only_edited_needs_no_parent(parent, tmp_path):
    replaced = child(parent, tmp_path / "replaced", ["red 0"], count=5, replace=True)
    edit = {"rename": {"red 1": "scarlet"}, "retire": ["red 2"]}
    in_turn = Classifier.load(replaced)
    in_turn.edit(**edit)
    assert_same_head(Classifier.combine([replaced, child(parent, tmp_path / "e", edit=edit)], tmp_path / "c"), in_turn)
    both = Classifier.combine([replaced, child(parent, tmp_path / "more", LEFT)], tmp_path / "d", parent=parent)
    assert_same_head(both, teach(Classifier.load(replaced), LEFT))


CONFLICTS = [
    ({"rename": {"red 0": "a"}}, {"rename": {"red 0": "b"}}, "several names", {"rename": {"b": "a"}}),
    ({"merge": {"red 0": "red 1"}}, {"merge": {"red 1": "red 0"}}, "several names", {"rename": {"red 0": "red 1"}}),
    ({"rename": {"red 0": "a"}}, {"rename": {"red 1": "a"}}, "two classes in", {"rename": {"a": "b"}}),
    ({"retire": ["red 0"]}, {"rename": {"red 0": "a"}}, "retired or replaced", {"retire": ["a"]}),
    ({"retire": ["red 1"]}, {"merge": {"red 0": "red 1"}}, "retired or replaced", None),
    ({"retire": ["red 3"]}, None, "retired or replaced", {"retire": ["red 3"]}),
]


@pytest.mark.parametrize(("first", "second", "message", "way_out"), CONFLICTS)
def test_a_conflict_is_refused_and_its_way_out_works(parent, tmp_path, first, second, message, way_out):
    one = child(parent, tmp_path / "one", edit=first)
    other = child(parent, tmp_path / "other", ["red 3"], edit=second, count=9)  # other images than the parent's
    with pytest.raises(NHLoraError, match=f"conflict.*{message}.*nhlora edit"):
        Classifier.combine([one, other], tmp_path / "both")
    assert not (tmp_path / "both").exists()
    if way_out:
        mended = child(other, tmp_path / "mended", edit=way_out)
        classes = Classifier.combine([one, mended], tmp_path / "both").classes
        assert len(classes) == len(Classifier.load(mended).classes)


def test_the_parent_is_asked_for_only_when_it_cannot_be_found(cli, base, parent, trained, tmp_path):
    away = [shutil.copytree(folder, tmp_path / "away" / folder.name) for folder in trained]
    words = ["combine", *away, "--output_dir", tmp_path / "both"]
    outcome = cli(*words)
    assert outcome.status == 1 and "--parent" in outcome.err
    assert Classifier.load(parent).inspect()["fingerprint"] in outcome.err
    stranger = saved(teach(fresh(base), LEFT), tmp_path / "stranger")
    assert "is not it" in cli(*words, "--parent", stranger).err
    assert "no ancestor" in cli(*words, "--parent", parent, "--parent", stranger).err
    assert cli(*words, "--parent", parent).status == 0
    outcome = cli("combine", away[0], parent, "--output_dir", tmp_path / "line")
    assert "adds nothing" in outcome.err
    torch.testing.assert_close(*(tiny.logits(Classifier.load(own).model) for own in (away[0], tmp_path / "line")))


@pytest.mark.parametrize("published", [0, 1])
def test_a_combination_is_pushed_over_either_side_and_learns_on(cli, hub, parent, trained, tmp_path, published):
    push(parent, "user/shop")
    push(trained[published], "user/shop")
    shutil.rmtree(hub.cache, ignore_errors=True)
    other = shutil.copytree(trained[1 - published], tmp_path / "b|<i>")
    combined = Classifier.combine(["user/shop@task-002", other], tmp_path / "both")
    assert push(tmp_path / "both", "user/shop") == ["task-003"]
    card, shown = hub.repos["user/shop"].files("main")["README.md"].decode(), cli("inspect", "user/shop").out
    prints = [Classifier.load(folder).inspect()["fingerprint"] for folder in trained]
    assert all(own in card and own in shown for own in prints) and "<i>" not in card
    assert str(tmp_path) not in json.dumps(combined.inspect()["tasks"])
    combined.learn(tiny.dataset(tiny.names("blue")), tmp_path / "next", effort="full", **tiny.TRAINING)
    assert push(tmp_path / "next", "user/shop") == ["task-004"]
    assert combined.predict(tiny.images("blue 0", 1, "test"))[0].novelty is not None


def test_names_that_nearly_match_and_classes_that_nearly_coincide_are_reported(parent, tmp_path, caplog):
    first = child(parent, tmp_path / "a", ["red 4", "red Milk", "red yogurt", "red 7"], count=12)
    second = child(parent, tmp_path / "b", ["red 4'", "red milk", "red yoghurt", "red 77"], count=12)
    with pytest.raises(NHLoraError, match="almost alike: 'red milk' and 'red Milk'"):
        Classifier.combine([first, second], tmp_path / "both", parent=parent)
    Classifier.combine([first, second], tmp_path / "both", parent=parent, force=True)
    (letter,), (alike,) = ([line for line in caplog.messages if word in line] for word in ("letter", "statistics"))
    assert "red yoghurt" in letter and "red 77" not in letter
    assert "red 4'" in alike and alike.count(" and '") + alike.count(' and "') == 1
    again = child(parent, tmp_path / "c", ["red 4", "red Milk", "red yogurt", "red 7"], "full", count=12)
    with pytest.raises(NHLoraError, match="same 48 images, which would be miscounted"):
        Classifier.combine([first, again], tmp_path / "twice", parent=parent)


def test_no_more_than_two_inputs_states_are_in_memory_at_once(parent, tmp_path, monkeypatch):
    siblings = [child(parent, tmp_path / str(n), tiny.names("red", 1, 4 + n)) for n in range(5)]
    read, states, most = stored_state._read, [], 0

    def counted(path):
        nonlocal most
        found = read(path)
        states.append(weakref.ref(found))
        most = max(most, sum(own() is not None for own in states))
        return found

    monkeypatch.setattr(stored_state, "_read", counted)
    Classifier.combine(siblings, tmp_path / "all", parent=parent)
    assert 1 <= most <= 2


def test_what_does_not_fit_is_refused_with_the_cause(cli, base, parent, tmp_path):
    tiny.backbone(seed=1).save_pretrained(tmp_path / "other-base")
    tiny.processor().save_pretrained(tmp_path / "other-base")
    misfits = {
        "base model": fresh(str(tmp_path / "other-base")),
        "preprocessing: size": Classifier.create(base, image_size=32, config=NHLoraConfig(**BY_NEED)),
        "head: pooling or prefix_grid": fresh(base, prefix_grid=None),
        "adapted layers": fresh(base, layers_to_transform=[2]),
        "'learnt'": fresh(base, head="learnt", train_tasks="all"),
    }
    folders = {cause: saved(teach(own, LEFT), tmp_path / str(n)) for n, (cause, own) in enumerate(misfits.items())}
    whole = saved(teach(fresh(base), LEFT), tmp_path / "whole")
    damage = {
        "came without": lambda folder: (folder / STATE).unlink(),
        "is damaged": lambda folder: (folder / STATE).write_bytes((whole / STATE).read_bytes()[:-9]),
        "belongs to another": lambda folder: shutil.copy(parent / STATE, folder),
        "adapter file has": lambda folder: shutil.copy(parent / "adapter_model.safetensors", folder),
    }
    for number, (cause, spoil) in enumerate(damage.items()):
        folders[cause] = shutil.copytree(whole, tmp_path / f"damaged-{number}")
        spoil(folders[cause])
    for cause, folder in folders.items():
        outcome = cli("combine", parent, folder, "--output_dir", tmp_path / "out")
        assert outcome.status == 1 and cause in outcome.err and str(folder) in outcome.err
    assert "from 2 to" in cli("combine", parent, "--output_dir", tmp_path / "out").err
    assert "never changed" in cli("combine", parent, whole, "--output_dir", whole / "out").err
    assert not (tmp_path / "out").exists()


def test_released_adapters_combine_though_their_merges_pooled_rows(tmp_path):
    released = ROOT / "tests/released/format-1"
    more = child(released / "rounds", tmp_path / "more", ["red 1", "green 0"])
    combined = Classifier.combine([released / "edited", more], tmp_path / "both")
    images = combined.inspect()["images"]
    assert (images["red 2"], images["scarlet"], images["green 0"]) == (12 + 12 + 8, 12, 8) and "blue 3" not in images
    again = Classifier.combine([tmp_path / "both", released / "unlabeled"], tmp_path / "all")
    assert again.inspect()["images"] == images and tiny.logits(again.model).isfinite().all()
