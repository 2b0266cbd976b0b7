"""New Ties and its learners as hand-written Numba loops, one seed per call.

They have every advantage that the library has: tabulated macros, float32 tables, row totals,
and storage by visited state.
Each returns the share of decisions in range over the last tenth of its run.
"""

import numpy as np
from numba import njit

from fmdp_jax.envs.terrain import nearest_plants, walks

ACTIONS, CUTOFF = 6, 0.01
POSE, MEMORY, ENERGY, BAG, DIET = 0, 1, 2, 3, 5
inline = njit(inline="always", fastmath=True, error_model="numpy")
compiled = njit(nogil=True, fastmath=True, error_model="numpy")


def world(env):
    terrain = env.terrain
    routes, distances = nearest_plants(terrain)
    start = np.array([terrain.start, terrain.look(np.array([terrain.start]))[0], 500, 0, 0, 0x55])
    return (
        walks(terrain).astype(np.int16),
        routes.astype(np.int8),
        distances.astype(np.int8),
        np.array([n.bit_count() for n in range(256)], np.int8),
        start,
        np.array(env.spec.sizes),
        (env.tick, env.meal, env.pick, env.least),
    )


@inline
def observe(world, agent, x):
    _, _, distances, ones, _, sizes, _ = world
    energy = agent[ENERGY]
    if energy < 200:
        x[0] = 0
    elif energy > 800:
        x[0] = sizes[0] - 1
    else:
        x[0] = 1 + (energy - 200) * (sizes[0] - 2) // 601
    x[3] = (8 - ones[agent[DIET]]) * sizes[3] // 9
    x[4] = ones[agent[DIET]] * sizes[3] // 9
    for kind in range(2):
        x[1 + kind] = (agent[BAG + kind] * (sizes[1] - 1) + 7) // 8
        distance = distances[agent[POSE] >> 3, kind, agent[MEMORY] >> 4 * kind & 15]
        x[5 + kind] = distance * sizes[5] // 24


@inline
def step(world, agent, action):
    moves, routes, _, ones, _, _, (tick, meal, pick, least) = world
    kind, gain, primitives = action & 1, 0, 5
    if action < 2:
        primitives = 1
        if agent[BAG + kind] > 0:
            others = 8 - ones[agent[DIET]] if kind else ones[agent[DIET]]
            gain = meal * min(others, 4) // 4
            agent[BAG + kind] -= 1
            agent[DIET] = (agent[DIET] << 1 | kind) & 255
    elif action != 4:
        route, primitives = -1, 0
        if action < 4:
            route = routes[agent[POSE] >> 3, kind, agent[MEMORY] >> 4 * kind & 15]
        if route < 0:
            route = 10 + int(np.random.random() * 64)
        else:
            picked = min(pick, 8 - agent[BAG + kind])
            agent[BAG + kind] += picked
            primitives = max(picked, 1)
        pose = agent[POSE]
        agent[POSE] = moves[pose, route, 0]
        agent[MEMORY] |= moves[pose, route, 1]
        primitives += moves[pose, route, 2]
    before = agent[ENERGY]
    energy = max(min(before + gain - tick, 1000) - (max(primitives, least) - 1) * tick, 0)
    agent[ENERGY] = energy
    change = np.float32(energy - before) * np.float32(0.001)
    if 200 <= energy <= 800:
        return min(change, np.float32(0)), 1
    towards = change if energy < 200 else -change
    return (towards if towards > 0 else np.float32(-1)), 0


@inline
def choose_action(q, action_count, epsilon):
    if epsilon > 0 and np.random.random() < epsilon:
        return int(np.random.random() * action_count)
    best, ties = 0, 1
    for action in range(1, action_count):
        if q[action] > q[best]:
            best, ties = action, 1
        elif q[action] == q[best]:
            ties += 1
            if np.random.random() * ties < 1:
                best = action
    return best


@inline
def mark(entry, entries, traces, live):
    """Set an entry's trace to 1 in the list of live traces, and return the list's length."""
    for slot in range(live):
        if entries[slot] == entry:
            traces[slot] = 1
            return live
    entries[live], traces[live] = entry, 1
    return live + 1


@inline
def learn(weights, change, decay, entries, traces, live):
    kept = 0
    for slot in range(live):
        weights[entries[slot]] += change * traces[slot]
        if traces[slot] * decay >= CUTOFF:
            entries[kept], traces[kept] = entries[slot], traces[slot] * decay
            kept += 1
    return kept


@inline
def begin(world, seed):
    np.random.seed(seed)
    agent, x, y = world[4].copy(), np.zeros(7, np.int64), np.zeros(7, np.int64)
    observe(world, agent, x)
    return agent, x, y, np.zeros(512, np.int64), np.zeros(512, np.float32), np.zeros(6, np.float32)


@inline
def flat(x, sizes):
    index = 0
    for variable in range(7):
        index = index * sizes[variable] + x[variable]
    return index


@inline
def parent_row(x, variable, sizes):
    return (x[0] * sizes[3] + x[3]) * sizes[4] + x[4] if variable == 0 else x[variable]


@compiled
def factored_td(world, seed, steps, alpha, gamma, trace_decay, epsilon):
    sizes, score = world[5], 0
    width, rows = sizes[:5].max(), sizes[0] * sizes[3] * sizes[4]
    agent, x, y, entries, traces, q = begin(world, seed)
    weights = np.zeros(5 * width, np.float32)
    rewards = np.zeros((width, width), np.float32)
    counts = np.zeros((5, rows, ACTIONS, width), np.float32)
    totals = np.zeros((5, rows, ACTIONS), np.float32)
    worth = np.zeros(width, np.float32)
    live = 0
    for t in range(steps):
        q[:] = 0
        for i in range(5):
            row = parent_row(x, i, sizes)
            for level in range(sizes[i]):
                worth[level] = gamma * weights[i * width + level]
                if i == 0:
                    worth[level] += rewards[x[0], level]
            for action in range(ACTIONS):
                if totals[i, row, action] == 0:
                    q[action] += worth[x[i]]
                else:
                    expected = np.float32(0)
                    for level in range(sizes[i]):
                        expected += counts[i, row, action, level] * worth[level]
                    q[action] += expected / totals[i, row, action]
        action = choose_action(q, ACTIONS, epsilon)
        reward, in_range = step(world, agent, action)
        observe(world, agent, y)
        error = reward
        for i in range(5):
            error += gamma * weights[i * width + y[i]] - weights[i * width + x[i]]
            live = mark(i * width + x[i], entries, traces, live)
            row = parent_row(x, i, sizes)
            counts[i, row, action, y[i]] += 1
            totals[i, row, action] += 1
        live = learn(weights, alpha * error / 5, gamma * trace_decay, entries, traces, live)
        rewards[x[0], y[0]] += alpha * (reward - rewards[x[0], y[0]])
        for i in range(7):
            x[i] = y[i]
        if t >= steps - steps // 10:
            score += in_range
    return score / (steps // 10)


@compiled
def factored_sarsa(world, seed, steps, alpha, gamma, trace_decay, epsilon):
    score, width = 0, world[5][:5].max()
    agent, x, y, entries, traces, q = begin(world, seed)
    weights = np.zeros(5 * width * ACTIONS, np.float32)
    live, action = 0, choose_action(q, ACTIONS, epsilon)
    for t in range(steps):
        error, in_range = step(world, agent, action)
        observe(world, agent, y)
        q[:] = 0
        for i in range(5):
            entry = (i * width + x[i]) * ACTIONS + action
            error -= weights[entry]
            live = mark(entry, entries, traces, live)
            for other in range(ACTIONS):
                q[other] += weights[(i * width + y[i]) * ACTIONS + other]
            x[i] = y[i]
        action = choose_action(q, ACTIONS, epsilon)
        change = alpha * (error + gamma * q[action]) / 5
        live = learn(weights, change, gamma * trace_decay, entries, traces, live)
        if t >= steps - steps // 10:
            score += in_range
    return score / (steps // 10)


@inline
def directory(sizes, steps):
    """A hash table where most states cannot be visited, and the rows that it hands out."""
    if sizes.prod() <= 2 * steps:
        return np.zeros((0, 2), np.int32), sizes.prod()
    return np.zeros((1 << int(np.log2(1.5 * steps) + 1), 2), np.int32), steps + 3


@inline
def row_of(x, sizes, slots, used):
    state = flat(x, sizes)
    if not len(slots):
        return state
    slot = (state * 0x9E3779B1 >> 12) & (len(slots) - 1)
    while slots[slot, 0] and slots[slot, 1] != state:
        slot = (slot + 1) & (len(slots) - 1)
    if not slots[slot, 0]:
        used[0] += 1
        slots[slot, 0], slots[slot, 1] = used[0], state
    return slots[slot, 0]


def q_table(rule):
    """SARSA(λ) or one of its relatives, each compiled without the others' branches."""
    greedy, expected, dutch = (
        rule == name for name in ("q-learning", "expected-sarsa", "true-online")
    )

    @compiled
    def run(world, seed, steps, alpha, gamma, trace_decay, epsilon):
        sizes, score, used = world[5], 0, np.zeros(1, np.int32)
        agent, x, _, entries, traces, q = begin(world, seed)
        slots, rows = directory(sizes, steps)
        weights, foreseen = np.zeros(rows * ACTIONS, np.float32), np.float32(0)
        live, entry = (
            0,
            row_of(x, sizes, slots, used) * ACTIONS + choose_action(q, ACTIONS, epsilon),
        )
        for t in range(steps):
            reward, in_range = step(world, agent, entry % ACTIONS)
            observe(world, agent, x)
            row = row_of(x, sizes, slots, used) * ACTIONS
            best, mean = weights[row], np.float32(0)
            for action in range(ACTIONS):
                q[action] = weights[row + action]
                best, mean = max(best, q[action]), mean + q[action] / ACTIONS
            following = row + choose_action(q, ACTIONS, epsilon)
            ahead = best if greedy else weights[following]
            if expected:
                ahead = best + epsilon * (mean - best)
            error, cuts = reward + gamma * ahead - weights[entry], weights[following] < best
            if dutch:
                drift, foreseen, slot = weights[entry] - foreseen, ahead, 0
                while slot < live and entries[slot] != entry:
                    slot += 1
                left = traces[slot] if slot < live else 0
                entries[slot], traces[slot], live = (
                    entry,
                    left + 1 - alpha * left,
                    max(live, slot + 1),
                )
                weights[entry] -= alpha * drift
                error += drift
            else:
                live = mark(entry, entries, traces, live)
            live = learn(weights, alpha * error, gamma * trace_decay, entries, traces, live)
            live, entry = 0 if greedy and cuts else live, following
            if t >= steps - steps // 10:
                score += in_range
        return score / (steps // 10)

    return run


@compiled
def random_evaluation(world, seed, steps, alpha, gamma, trace_decay, epsilon):
    sizes, score, used = world[5], 0, np.zeros(1, np.int32)
    agent, x, _, entries, traces, _ = begin(world, seed)
    slots, rows = directory(sizes, steps)
    values, live, state = np.zeros(rows, np.float32), 0, row_of(x, sizes, slots, used)
    for t in range(steps):
        reward, in_range = step(world, agent, int(np.random.random() * ACTIONS))
        observe(world, agent, x)
        following = row_of(x, sizes, slots, used)
        change = alpha * (reward + gamma * values[following] - values[state])
        live = mark(state, entries, traces, live)
        live, state = learn(values, change, gamma * trace_decay, entries, traces, live), following
        if t >= steps - steps // 10:
            score += in_range
    return score / (steps // 10)


@compiled
def v_table(world, seed, steps, alpha, gamma, trace_decay, epsilon):
    sizes, score, handed = world[5], 0, np.zeros(1, np.int32)
    slots, rows = directory(sizes, steps)
    agent, x, _, entries, traces, q = begin(world, seed)
    values = np.zeros(rows, np.float32)
    heads = np.zeros(rows, np.int32)
    links = np.empty((steps + 1, 3), np.int32)  # next link, action, successor
    sums = np.empty((steps + 1, 2), np.float32)  # visits, reward
    visits = np.zeros(ACTIONS, np.float32)
    live, used, state = 0, 0, row_of(x, sizes, slots, handed)
    for t in range(steps):
        q[:], visits[:], link = 0, 0, heads[state]
        while link:
            q[links[link, 1]] += sums[link, 1] + gamma * sums[link, 0] * values[links[link, 2]]
            visits[links[link, 1]] += sums[link, 0]
            link = links[link, 0]
        for action in range(ACTIONS):
            q[action] /= max(visits[action], np.float32(1))
        action = choose_action(q, ACTIONS, epsilon)
        reward, in_range = step(world, agent, action)
        observe(world, agent, x)
        following, link = row_of(x, sizes, slots, handed), heads[state]
        while link and (links[link, 1] != action or links[link, 2] != following):
            link = links[link, 0]
        if not link:
            used = link = used + 1
            links[link, 0], links[link, 1], links[link, 2] = heads[state], action, following
            sums[link, 0], sums[link, 1], heads[state] = 0, 0, link
        sums[link, 0] += 1
        sums[link, 1] += reward
        change = alpha * (reward + gamma * values[following] - values[state])
        live = mark(state, entries, traces, live)
        live = learn(values, change, gamma * trace_decay, entries, traces, live)
        state = following
        if t >= steps - steps // 10:
            score += in_range
    return score / (steps // 10)
