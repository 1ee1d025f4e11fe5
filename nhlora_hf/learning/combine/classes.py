"""Which rows of several heads are one class, and what it is called. The logs decide, so a rename loses no class.

Each task and edit leaves claims on the classes that it touches. A claim lapses once an adapter that has heard of it
says otherwise. Claims that are left over and contradict each other are a conflict.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nhlora_hf.errors import NHLoraError, require, shortlist
from nhlora_hf.learning.combine.lineage import Entry, Lineage

NAMED, TAUGHT, CORRECTED, MERGED, RETIRED = "named", "taught", "corrected", "merged", "retired"
Origin = tuple[int, str, int]  # of a class: the number and fingerprint of the task that began it, and its place there


class Claim(NamedTuple):
    kind: str
    name: str
    by: str  # the fingerprint of the task or edit


class Row(NamedTuple):
    origins: frozenset[Origin]
    name: str


@dataclass
class Ledger:
    """An adapter's classes, as its log gives them."""

    adapter: str
    rows: list[Row] = field(default_factory=list)  # in the order of the head
    claims: dict[Origin, frozenset[Claim]] = field(default_factory=dict)

    def follow(self, entry: Entry) -> None:
        self.adapter = entry["fingerprint"]
        if "edit" in entry:
            self._edit(entry["edit"], entry.get("pooled", False))
        elif not entry.get("unlabeled"):
            self._take_out(entry.get("removed", {}), entry.get("dropped_rows", []))
            self._teach(entry["task"], entry["classes"], entry.get("replace", False))
            for place, name in enumerate(entry.get("parts", []), len(entry["classes"])):
                self.rows.append(Row(frozenset({(entry["task"], self.adapter, place)}), name))
                self._claim(self.rows[-1], MERGED)

    def _take_out(self, classes: Collection[str], dropped: Collection[int]) -> None:
        """An emptied row is not retired: another side may still add to it."""
        for row in self.rows:
            if row.name in classes:
                self._claim(row, CORRECTED)
        self.rows = [row for place, row in enumerate(self.rows) if place not in dropped]

    def _teach(self, task: int, names: list[str], replace: bool) -> None:
        origins = {name: frozenset({(task, self.adapter, place)}) for place, name in enumerate(names)}
        last = {row.name: place for place, row in enumerate(self.rows) if row.name in origins}
        for row in self.rows:
            if row.name in last:
                self._claim(row, RETIRED if replace else TAUGHT)
        fresh = {name: Row(own, name) for name, own in origins.items() if replace or name not in last}
        for row in fresh.values():
            self._claim(row, NAMED)
        kept = (row for place, row in enumerate(self.rows) if not replace or last.get(row.name, place) == place)
        self.rows = [fresh.get(row.name, row) for row in kept] + [fresh[name] for name in fresh if name not in last]

    def _edit(self, edit: dict[str, Any], pooled: bool) -> None:
        rename, merge, retire = edit["rename"], edit["merge"], set(edit["retire"])
        taken_in: dict[str, frozenset[Origin]] = defaultdict(frozenset)
        for row in self.rows:
            if row.name in retire or row.name in merge:
                self._claim(row, RETIRED if row.name in retire else MERGED)
            if pooled and row.name in merge:
                taken_in[merge[row.name]] |= row.origins
        rows = [row for row in self.rows if row.name not in retire and not (pooled and row.name in merge)]
        self.rows = []
        for origins, name in rows:
            owner = merge.get(name, name)
            self.rows.append(Row(origins | taken_in[name], rename.get(owner, owner)))
            if owner in rename:
                self._claim(self.rows[-1], NAMED)

    def _claim(self, row: Row, kind: str) -> None:
        ends = {RETIRED: (NAMED, TAUGHT, MERGED), MERGED: (NAMED, MERGED)}.get(kind, (kind,))
        for origin in row.origins:
            standing = (claim for claim in self.claims.get(origin, ()) if claim.kind not in ends)
            self.claims[origin] = frozenset({*standing, Claim(kind, row.name, self.adapter)})


def read_ledger(lineage: Lineage, adapter: str, row_names: list[str], name: str) -> Ledger:
    """Format 1 gave a merged class one row, and its log does not say so. Such merges are marked `pooled` here."""
    earlier = [entry for own, entry in lineage.entries.items() if lineage.descends(adapter, own)]
    merges = [entry for entry in earlier if entry.get("edit", {}).get("merge")]
    while True:
        ledger = _replay(lineage, earlier)
        if [row.name for row in ledger.rows] == row_names:
            return ledger
        require(merges, f"{name} is damaged: its log does not lead to its classes; copy or download it again")
        merges.pop(0)["pooled"] = True


def _replay(lineage: Lineage, entries: list[Entry]) -> Ledger:
    heirs: dict[str, int] = defaultdict(int)
    for entry in entries:
        for parent in entry["parents"]:
            heirs[parent] += 1
    ledgers: dict[str, Ledger] = {}
    for entry in entries:
        inherited = []
        for parent in entry["parents"]:
            heirs[parent] -= 1
            own = ledgers[parent] if heirs[parent] else ledgers.pop(parent)
            inherited.append(Ledger(parent, list(own.rows), dict(own.claims)) if heirs[parent] else own)
        if "combined" in entry:
            ledger = join_ledgers(lineage, inherited, entry["parents"])
        else:
            ledger = inherited[0] if inherited else Ledger("")
        ledger.follow(entry)
        ledgers[ledger.adapter] = ledger
    return ledgers[entries[-1]["fingerprint"]]


def join_ledgers(lineage: Lineage, ledgers: Sequence[Ledger], names: Sequence[str]) -> Ledger:
    """The combination's classes, oldest first. `names` are those of the adapters, for a conflict's message."""
    claims = {origin: _standing(lineage, ledgers, origin) for ledger in ledgers for origin in ledger.claims}
    classes: dict[tuple[int, str], set[Origin]] = defaultdict(set)
    for side, ledger in enumerate(ledgers):
        for row in ledger.rows:
            classes[side, row.name] |= row.origins
    group_of = connected(classes.values())
    holders: dict[frozenset[Origin], list[tuple[int, str]]] = defaultdict(list)
    for holder, origins in classes.items():
        holders[group_of[min(origins)]].append(holder)

    name_of: dict[Origin, str] = {}
    bearers: dict[tuple[int, str], str] = {}
    for group, held in holders.items():
        name = _agreed_name({claim for origin in group for claim in claims[origin]}, held, names)
        if name is None:
            continue
        name_of |= dict.fromkeys(group, name)
        for side, own in dict(held).items():
            other = bearers.setdefault((side, name), own)
            require(
                other == own,
                f"conflict: {own!r:.80} and {other!r:.80} are two classes in {names[side]}, and a rename elsewhere "
                f"would call both {name!r:.80}. Merge them, or rename one, with `nhlora edit`, and combine again",
            )
    require(name_of, "every class is retired in one of these adapters, so none would be left")

    def links(row: Row) -> set[Any]:
        """Rows that began apart under one name become one, unless they are parts that a merge brought in."""
        is_main = any(all(claim.kind != MERGED for claim in claims[origin]) for origin in row.origins)
        return {*row.origins, *[name_of[min(row.origins)]] * is_main}

    live = (row for ledger in ledgers for row in ledger.rows if min(row.origins) in name_of)
    joined = [
        frozenset(o for o in group if not isinstance(o, str)) for group in {*connected(map(links, live)).values()}
    ]
    return Ledger("", [Row(origins, name_of[min(origins)]) for origins in sorted(joined, key=min)], claims)


def _standing(lineage: Lineage, ledgers: Sequence[Ledger], origin: Origin) -> frozenset[Claim]:
    knowing = [ledger for ledger in ledgers if origin in ledger.claims]
    return frozenset(
        claim
        for claim in frozenset().union(*(ledger.claims[origin] for ledger in knowing))
        if all(claim in ledger.claims[origin] for ledger in knowing if lineage.descends(ledger.adapter, claim.by))
    )


def _agreed_name(claims: set[Claim], holders: list[tuple[int, str]], names: Sequence[str]) -> str | None:
    """None if the class is retired."""
    kinds = {claim.kind for claim in claims} - {CORRECTED}
    if kinds == {RETIRED}:
        return None
    proposed = {claim.name for claim in claims if claim.kind == NAMED} or {name for _, name in holders}
    if RETIRED not in kinds and len(proposed) == 1:
        return proposed.pop()
    held = shortlist([f"{name!r} in {names[side]}" for side, name in holders], 6)
    if RETIRED in kinds:
        retired = min(claim.name for claim in claims if claim.kind == RETIRED)
        raise NHLoraError(
            f"conflict: one adapter retired or replaced the class {retired!r:.80}, and another has since taught, "
            f"renamed or merged it ({held}). Retire it there too, with `nhlora edit --retire`, or combine a version "
            "from before either change"
        )
    raise NHLoraError(
        f"conflict: renames or merges give one class several names ({held}). Make the adapters agree, with "
        "`nhlora edit --rename` or `--merge`, and combine again"
    )


def connected(sets: Iterable[Iterable[Hashable]]) -> dict[Any, frozenset[Any]]:
    """For each member, all that it reaches through sets that overlap."""
    groups: dict[Any, frozenset[Any]] = {}
    for members in map(frozenset, sets):
        group = members.union(*{groups[member] for member in members if member in groups})
        groups |= dict.fromkeys(group, group)
    return groups
