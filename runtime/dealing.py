"""Share the lanes out among the actors, evenly and with few moves."""

from collections.abc import Callable, Iterator

SHORT_SECONDS = 2.0  # A replay that always counts as short.
FIRST_SECONDS = 8.0  # One that is worth it, to get an actor its first lane.


def deal[L](
    orphans: list[L], hands: list[list[L]], replay_seconds: Callable[[L], float], round_seconds: float
) -> Iterator[tuple[L, int]]:
    """Moves, each a lane and the index of the hand that it goes to. The orphans go in runs of neighbours.

    A healthy lane moves only while its replay is short beside the wait that it saves. So where episodes are
    long, a new actor fills up over several rounds, as they begin anew.
    """
    total = len(orphans) + sum(map(len, hands))
    by_load = sorted(range(len(hands)), key=lambda i: -len(hands[i]))
    quotas = {i: total // len(hands) + (rank < total % len(hands)) for rank, i in enumerate(by_load)}
    spare = {i: len(hands[i]) - quota for i, quota in quotas.items() if len(hands[i]) > quota}
    needs = {i: quota - len(hands[i]) for i, quota in quotas.items() if len(hands[i]) < quota}
    allowance = max(SHORT_SECONDS, round_seconds / 2)
    negligible = allowance / max(needs.values(), default=1)  # Below it, neighbours stay together.
    offered = [(max(replay_seconds(lane), negligible), i, lane) for i in spare for lane in reversed(hands[i])]
    offered.sort(key=lambda offer: offer[0])
    orphans, offered = orphans[::-1], offered[::-1]
    for taker, need in needs.items():
        spent = 0.0
        for taken in range(need):
            while offered and not spare[offered[-1][1]]:
                offered.pop()
            if orphans:
                yield orphans.pop(), taker
            elif offered:
                _, giver, lane = offered[-1]
                spent += replay_seconds(lane)
                if spent > (allowance if taken or hands[taker] else max(allowance, FIRST_SECONDS)):
                    break
                offered.pop()
                spare[giver] -= 1
                yield lane, taker
