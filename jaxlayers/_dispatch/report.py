"""The report that `autotune` returns."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Row:
    """The autotune result for one pass of one layer."""

    layer: str
    step: str
    seconds: dict[str, float]  # the minimum time of each implementation that gave correct results
    dropped: dict[str, str]  # the failure reason of each other implementation
    rule: str  # the heuristic's selection, which "auto" uses without tuning
    choice: str

    @property
    def gain(self) -> float | None:
        """The speedup of `choice` over `rule`, or None unless both ran."""
        if self.rule in self.seconds and self.choice in self.seconds:
            return self.seconds[self.rule] / self.seconds[self.choice]
        return None


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results of `autotune`, which print as a table."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        from tabulate import tabulate

        if not self.rows:
            return 'Nothing to tune: the function returns no result of a conv, LRN or pool with implementation="auto".'
        names = list(dict.fromkeys(name for row in self.rows for name in (*row.seconds, *row.dropped)))
        headers = ["layer", "pass", *(f"{name}, ms" for name in names), "rule", "choice", "gain"]
        cells = [
            [row.layer, row.step, *(_get_time_ms(row, name) for name in names), row.rule, row.choice, row.gain]
            for row in self.rows
        ]
        drops = [f"{r.layer} {r.step}: dropped {name}: {error}" for r in self.rows for name, error in r.dropped.items()]
        return "\n".join([tabulate(cells, headers, floatfmt=".2f", missingval="-"), *drops, *self.notes])


def _get_time_ms(row: Row, name: str) -> float | None:
    return 1e3 * row.seconds[name] if name in row.seconds else None
