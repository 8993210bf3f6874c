"""Monte Carlo rollouts.

Beliefs with one index call for the same choice, so each choice is worked out once and kept in a
memo. Random numbers are a hash of (seed, episode, what is drawn). So the memo cannot change a
result, and two policies that are given one seed meet the same rewards.
"""

import numpy as np

from playout.domains.mouselab.env import HIDDEN, Array
from playout.domains.mouselab.kernels.choices import PolicyParams, Scratch, score
from playout.domains.mouselab.kernels.jit import inlined, kernel, routine, signed, unsigned
from playout.domains.mouselab.kernels.state import (
    Rules,
    Space,
    click_cost,
    copy,
    index_of,
    locate,
    reveal,
    scatter,
    stop_value,
    true_value,
)

POLICY = -1
"""In place of a first action: let the policy choose."""

_STEP, _MIX, _REMIX = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_ODD, _PAIRS, _NIBBLES, _BYTES = np.array([0x55, 0x33, 0x0F, 0x01], np.uint64) * np.uint64(2**64 // 255)


@kernel
def play(
    rules: Rules,
    space: Space,
    params: PolicyParams,
    scratch: Scratch,
    memo: Array,
    beliefs: Array,
    firsts: Array,
    truths: Array,
    seed: int,
    returns: Array,
    counts: Array,
    actions: Array,
) -> None:
    """Play R episodes from each of `beliefs` [B, n + 1], beginning with the actions `firsts` [B].

    Clicks show `truths` [B, n], or a draw from the prior where those are HIDDEN. This fills in `returns`
    [B, R], the `counts` [B, R] of clicks, and as many actions as fit in `actions` [B, R, A].
    """
    stop, start, state = len(rules.nodes), scratch.states[0], scratch.states[1]
    for row in range(len(beliefs)):
        locate(space, beliefs[row], start)
        for repeat in range(returns.shape[1]):
            episode = _hash(np.uint64(seed), row * returns.shape[1] + repeat)
            copy(start, state)
            action, clicks, spent = signed(firsts[row]), 0, 0.0
            while True:
                if action == POLICY:
                    action = _choose(rules, space, params, scratch, memo, _uniform(episode, stop + clicks))
                if clicks < actions.shape[2]:
                    actions[row, repeat, clicks] = action
                if action == stop:
                    break
                node = unsigned(action)
                spent += click_cost(rules, state, node)
                reveal(space, state, node, unsigned(_outcome(rules, truths[row], node, episode)))
                action, clicks = POLICY, clicks + 1
            returns[row, repeat] = _payment(rules, space, scratch, truths[row], episode) - spent
            counts[row, repeat] = clicks


@inlined
def _payment(rules: Rules, space: Space, scratch: Scratch, truth: Array, episode: np.uint64) -> float:
    """What stopping at `scratch.states[1]` pays."""
    state, stop = scratch.states[1], len(rules.nodes)
    if rules.term_belief and len(space.worth):
        best = -np.inf
        for part in range(len(space.parts)):
            best = max(best, space.worth[state[part].klass])
        return best
    expected = stop_value(rules, state, scratch.paths)
    if rules.term_belief:
        return expected
    for node in range(stop):
        shown = state[node].outcome
        scratch.spare[node] = _outcome(rules, truth, unsigned(node), episode) if shown == HIDDEN else shown
    return true_value(rules, scratch.spare, scratch.paths, _uniform(episode, 2 * stop))


@inlined
def _hash(key: np.uint64, counter: int) -> np.uint64:
    """SplitMix64 (Steele et al. 2014), at the given place in the stream of `key`."""
    bits = key + np.uint64(counter + 1) * _STEP
    bits = (bits ^ (bits >> np.uint64(30))) * _MIX
    bits = (bits ^ (bits >> np.uint64(27))) * _REMIX
    return bits ^ (bits >> np.uint64(31))


@inlined
def _uniform(key: np.uint64, counter: int) -> float:
    return signed(_hash(key, counter) >> np.uint64(11)) * 2.0**-53


@inlined
def _outcome(rules: Rules, truth: Array, node: int, episode: np.uint64) -> int:
    if truth[node] != HIDDEN:
        return signed(truth[node])
    luck, outcome = _uniform(episode, node), 0
    for higher in range(1, rules.nodes[node].outcomes):
        outcome += luck >= rules.priors[node, higher].below
    return outcome


@inlined
def _choose(
    rules: Rules, space: Space, params: PolicyParams, scratch: Scratch, memo: Array, luck: float
) -> int:
    """The policy's action at `scratch.states[1]`.

    A line of the memo is one word, so threads can share it: an index, then a bit for each action.
    Bit 0 is for stopping. The others are for the nodes of the belief whose parts and slots are in order.
    """
    state, stop = scratch.states[1], len(rules.nodes)
    if not len(memo):
        return _choose_afresh(rules, space, params, scratch, luck)
    index = index_of(space, state)
    line = unsigned(scatter(index, len(memo)))
    word = memo[line]
    if word >> stop != index:
        word = memo[line] = index << stop | _tie_bits(rules, space, params, scratch)
    ties = word & ((1 << stop) - 1)
    if ties == 1:
        return stop
    skipped = int(luck * _count(ties))
    for skip in range(3):  # the usual few without a branch, which would be mispredicted
        ties &= ties - (skip < skipped)
    for _ in range(3, skipped):
        ties &= ties - 1
    bit = unsigned(_count(~ties & (ties - 1)))
    if not bit:
        return stop
    seated = space.owner[bit]
    own, slot, action = space.parts[state[seated].sitter], signed(bit) - space.parts[seated].top, 0
    for node in range(own.top, own.end):
        action += node * (state[node].slot == slot)
    return action


@inlined
def _count(word: int) -> int:
    """The number of ones, in a form that the compiler knows as one instruction."""
    bits = np.uint64(word)
    bits -= (bits >> np.uint64(1)) & _ODD
    bits = (bits & _PAIRS) + ((bits >> np.uint64(2)) & _PAIRS)
    return signed((((bits + (bits >> np.uint64(4))) & _NIBBLES) * _BYTES) >> np.uint64(56))


@routine
def _tie_bits(rules: Rules, space: Space, params: PolicyParams, scratch: Scratch) -> int:
    state, least = scratch.states[1], score(rules, space, params, scratch, signed(1))
    bits = signed(scratch.scores[len(rules.nodes)] >= least)
    for node in range(1, len(rules.nodes)):
        if scratch.scores[node] >= least:
            part = space.owner[node]
            top = space.parts[space.parts[part].first + state[part].seat].top
            bits |= 1 << (signed(top) + state[node].slot)
    return bits


@routine
def _choose_afresh(rules: Rules, space: Space, params: PolicyParams, scratch: Scratch, luck: float) -> int:
    least, count = score(rules, space, params, scratch, signed(1)), 0
    for action in range(len(scratch.scores)):
        scratch.spare[count] = action
        count += scratch.scores[action] >= least
    return signed(scratch.spare[int(luck * count)])
