"""The default planner: fixed rules on two signals, and one slot for each domain of images.

Novelty is the share of the task's images that the present features confuse with another class. Conflict is the share
of the old classes that training would move while too few of their images are at hand.

Training makes better features, but leaves the stored statistics of old classes out of date, and only a broad task
shows how to correct them. So the adapters train hard where there is no conflict, gently on a broad task, and otherwise
not at all. Any task whose classes are confused also gets a query slot and augmented views for the head's
covariance, which move no old feature.
"""

from collections import Counter
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from nhlora_hf.distributed import on_main_process
from nhlora_hf.heads.held_out import NewClasses
from nhlora_hf.heads.queries import scored_rows
from nhlora_hf.heads.statistics import ClassStatistics
from nhlora_hf.learning.growth import BOOTSTRAP, EXPAND, FREEZE, OPEN, REUSE, Decision, trust
from nhlora_hf.learning.plan import Plan, Planner, Sensed
from nhlora_hf.learning.rehearsal import training_size
from nhlora_hf.learning.training_items import FULL_EPOCHS, hard_schedule
from nhlora_hf.tuner.config import LAST_BLOCKS

RENEWAL_VIEWS = 3  # times the views, for a task that has all old images and so stands in for retraining


@dataclass
class Signals:
    novelty: float
    conflict: float
    nearest: list[int | None]  # for each block, the slot whose inputs are most like the task's
    distances: list[float]  # for each block, from that slot
    is_new_domain: bool
    exposed_images: float  # the old images whose features training would move

    @property
    def distance(self) -> float:
        return _distance(self.distances)


@dataclass
class Choice:
    action: str
    reason: str
    trains: bool = True
    gently: bool = False  # with the trainer's own schedule, and no augmentation


class DefaultPlanner(Planner):
    def may_add_query(self) -> bool:
        return self.config.max_query_slots > 0 and self.adapter.head.takes_queries and self.config.head_pooling != 0

    def plan(self, sensed: Sensed) -> Plan:
        self.state.planner = {}
        return on_main_process(lambda: self._plan(sensed))  # so that rounding cannot make processes grow apart

    def _plan(self, sensed: Sensed) -> Plan:
        signals = self._signals(sensed)
        choice = self._choose(sensed, signals)
        is_easy = signals.novelty < self.config.hard_novelty
        is_light = not (sensed.full_effort or sensed.task.unlabeled) and (choice.gently or is_easy)
        plan = Plan(choice.reason, self._decisions(sensed, signals, choice, is_light))
        plan.figures = {"confused": signals.novelty, "distance": signals.distance}
        plan.renews = choice.trains and sensed.has_all_images and not signals.is_new_domain
        multiple = RENEWAL_VIEWS if plan.renews else 1
        if self._needs_more_than_means(sensed, signals, plan.renews):
            plan.adds_query = self.may_add_query()
            plan.views = self.config.covariance_views * multiple
        if choice.trains and not choice.gently:
            views = self.config.training_views * multiple
            epochs = FULL_EPOCHS if sensed.full_effort else self._epochs(views / training_size(sensed.task), is_light)
            plan.schedule = hard_schedule(epochs, pixels=sensed.cache.height * sensed.cache.width)
            plan.augments = True
            # Many classes make the adapters keep detail anyway, and may need them to move far.
            rehearsed = sensed.task.rehearse.classes if sensed.task.rehearse else []
            plan.patch_losses = len({*sensed.task.classes, *rehearsed}) < self.config.broad_classes
        if self._has_conflict(signals) or sensed.task.unlabeled:
            plan.retention = 1.0
        if sensed.task.unlabeled:
            plan.trust = trust(len(sensed.rows), signals.novelty)
        return plan

    def _signals(self, sensed: Sensed) -> Signals:
        config, state, task = self.config, self.state, sensed.task
        found = [block.nearest_slot(inputs) for block, inputs in zip(state.blocks, sensed.summary.inputs, strict=True)]
        nearest = [slot for slot, _ in found]
        distances = [distance for _, distance in found]
        novelty = confused_share(
            sensed.summary.classes, state.statistics, self.adapter.backbone.width, config.row_classes
        )
        has_room = all(len(block.slots) < config.max_slots for block in state.blocks)
        is_new_domain = has_room and self._is_apart(sensed, _distance(distances), novelty)

        # A class is exposed to training by the share of its routing that goes to the slot which would train.
        counts = state.statistics.counts
        exposed = (counts > 0).float()
        if is_new_domain:
            exposed = torch.zeros_like(exposed)
        elif nearest[0] is not None:
            exposed = exposed * state.blocks[0].routing[:, nearest[0]]
        labels = Counter(task.train.labels + (task.rehearse.labels if task.rehearse else []))
        at_hand = counts.new_tensor([labels[name] for name in config.row_names])
        unprotected = exposed[at_hand < counts.clamp_max(config.rehearsal_images)]
        conflict = float(unprotected.sum() / exposed.sum()) if exposed.sum() > 1e-6 else 0.0
        return Signals(novelty, conflict, nearest, distances, is_new_domain, float(exposed @ counts))

    def _is_apart(self, sensed: Sensed, distance: float, novelty: float) -> bool:
        """Whether the router can keep the task's images apart from those of every slot."""
        config, classes = self.config, len(sensed.task.classes)
        if sensed.task.unlabeled:  # the classes are known, so any distance comes from the domain
            return distance > config.novelty_threshold
        if classes == 1 and novelty >= config.easy_novelty:  # a lone class can be confused only with old ones
            return False
        # A few classes can lie far from a slot's inputs although their domain is the same.
        return distance > (config.conflict_threshold if classes >= config.broad_classes else config.new_domain_distance)

    def _has_conflict(self, signals: Signals) -> bool:
        return signals.conflict > self.config.max_conflict + 1e-6

    def _choose(self, sensed: Sensed, signals: Signals) -> Choice:
        config, task = self.config, sensed.task
        action = OPEN if signals.is_new_domain else EXPAND
        if not self.adapter.has_slot_ranks:
            action = BOOTSTRAP
        confusion = f"the backbone confuses {signals.novelty:.0%} of these images"

        if reason := sensed.veto or sensed.frozen:
            return Choice(REUSE, reason, trains=False)
        if sensed.full_effort:
            return Choice(action, "effort is full")
        if task.unlabeled:
            return Choice(action, "the images have no labels, so it trains on its own guesses", gently=True)
        if signals.novelty < config.easy_novelty:
            return Choice(REUSE, f"the backbone confuses under {config.easy_novelty:.0%} of these images", trains=False)
        if not self.state.statistics.counts.any():
            return Choice(action, f"{confusion}, and no class is old")
        if not signals.exposed_images:
            return Choice(action, f"{confusion}, and they are unlike all before")
        if task.rehearse and len(task.train) < config.min_new_share * len(task.rehearse):
            return Choice(FREEZE, "the new images are too few to train on the old ones again", trains=False)
        if not self._has_conflict(signals):
            return Choice(action, f"{confusion}, and the old classes have images")
        if len(task.train) > config.outgrown_ratio * signals.exposed_images:
            return Choice(action, f"{confusion}, and they far outnumber the old ones")
        if len(task.classes) >= config.broad_classes and len(task.train) >= config.broad_images:
            return Choice(FREEZE, f"{confusion}, and they are varied enough to show how old classes move", gently=True)
        advice = f"to let it, rehearse {config.rehearsal_images} images or more of each"
        return Choice(FREEZE, f"training would move old classes; {advice}", trains=False)

    def _decisions(self, sensed: Sensed, signals: Signals, choice: Choice, is_light: bool) -> list[Decision]:
        config, banks = self.config, self.adapter.banks
        # A new slot moves the keys, and with them the features, which a vetoed task must leave as they are.
        opens = signals.is_new_domain and not (sensed.veto and self.adapter.has_slot_ranks)
        # Every image passes through the core, so it can train only while there is no old class.
        has_free_core = config.core_rank > 0 and not self.state.statistics.counts.any()
        first_trained = len(banks) - LAST_BLOCKS if is_light else 0
        decisions = []
        for position, bank in enumerate(banks):
            trains = choice.trains and position >= first_trained
            nearest = signals.nearest[position]
            slot: int | None = nearest
            source = None
            if nearest is None or opens:
                slot = len(bank.ranks)
                if config.copy_nearest_slot or not trains:  # only a copy leaves the features as they were
                    source = nearest
            elif signals.is_new_domain and not choice.trains:
                slot = None
            continued = nearest if slot == nearest else source
            held = 0 if continued is None else bank.ranks[continued]
            figures = {"novelty": signals.novelty, "conflict": signals.conflict, "rank_budget": config.r}
            figures |= {"consolidation": 0.0, "gate": float(bank.routes.gate), "distance": signals.distances[position]}
            new_ranks = max(config.r - held, 0) if trains else 0
            decisions.append(
                Decision(choice.action, slot, source, new_ranks, trains, trains and has_free_core, figures)
            )
        return decisions

    def _needs_more_than_means(self, sensed: Sensed, signals: Signals, renews: bool) -> bool:
        """Whether the task gets a query slot and augmented views."""
        if sensed.veto or sensed.task.unlabeled:
            return False
        # The slot must see enough of two classes to score them. A small top-up of known classes gives it none.
        new = sensed.summary.classes.statistics
        scored = scored_rows(new, new.counts + self.state.statistics.counts[sensed.rows])
        has_classes = renews or len({sensed.cache.classes[label] for label in scored.tolist()}) > 1
        return has_classes and (sensed.full_effort or signals.novelty >= self.config.easy_novelty)

    def _epochs(self, wanted: float, is_light: bool) -> int:
        epochs = min(wanted, FULL_EPOCHS)
        return max(round(epochs / 2 if is_light else epochs), self.config.min_epochs)


def _distance(distances: list[float]) -> float:
    """The first block's inputs never change, and most other blocks must agree, because each routes for itself."""
    return min(distances[0], median(distances))


def confused_share(new: NewClasses, stored: ClassStatistics, width: int, row_classes: list[int]) -> float:
    """The leave-one-out error of nearest class means on the CLS token, among the old classes and the new.

    The head does better, but with few classes it is right too often to show whether the features suit the images.
    """
    tokens = new.sample.features[:, :width]
    rows = new.sample.rows
    sums = stored.means[:, :width] * stored.counts[:, None]
    sums.index_add_(0, new.rows, new.statistics.means[:, :width] * new.statistics.counts[:, None])
    own: Tensor = (tokens * F.normalize(sums[rows] - tokens, dim=1)).sum(dim=1)
    scores = (tokens @ F.normalize(sums, dim=1).T).scatter_(1, rows[:, None], own[:, None])
    classes = rows.new_tensor(row_classes or range(len(sums)))  # another row of its own class is no mistake
    is_wrong = (scores.amax(dim=1) > own) & (classes[scores.argmax(dim=1)] != classes[rows])
    return float(is_wrong.float().mean())
