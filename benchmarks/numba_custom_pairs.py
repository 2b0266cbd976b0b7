"""The pairs of `custom_pairs` as hand-written Numba loops, one seed per call.

Each takes the settings of its environment and learner, and returns the sweep's default metric over
the last tenth of its run.
"""

import numpy as np

from benchmarks.custom_pairs import (
    CAPACITY,
    CART_BINS,
    CUSTOMERS,
    GRID_SIDE,
    HIDDEN_UNITS,
    MAX_ORDER,
    MOVES,
    WIND,
)
from benchmarks.numba_new_ties import choose_action, compiled, inline

F = np.float32
MOVE_TABLE, WIND_TABLE = np.array(MOVES), np.array(WIND)
CART_LIMITS = np.float32([2.4, 3.0, 0.21, 3.0])
# The offset of each layer in the network's flat parameters.
HIDDEN_BIAS, OUTPUT, OUTPUT_BIAS = 4 * HIDDEN_UNITS, 5 * HIDDEN_UNITS, 7 * HIDDEN_UNITS


@compiled
def run_windy_grid(settings, seed, steps):
    slip, learning_rate, discount, epsilon = settings
    np.random.seed(seed)
    q = np.zeros((GRID_SIDE, GRID_SIDE, 4), F)
    x, y, length, total, episode_count = 0, int(np.random.random() * GRID_SIDE), 0, 0, 0
    for t in range(steps):
        action = choose_action(q[x, y], 4, epsilon)
        move = int(np.random.random() * 4) if np.random.random() < slip else action
        next_x = min(max(x + MOVE_TABLE[move, 0], 0), GRID_SIDE - 1)
        next_y = min(max(y + MOVE_TABLE[move, 1] + WIND_TABLE[x], 0), GRID_SIDE - 1)
        at_goal = next_x == GRID_SIDE - 2 and next_y == GRID_SIDE // 2
        row = q[next_x, next_y]
        next_value = F(0) if at_goal else max(row[0], row[1], row[2], row[3])
        q[x, y, action] += learning_rate * (discount * next_value - F(1) - q[x, y, action])
        x, y, length = next_x, next_y, length + 1
        if at_goal:
            if t >= steps - steps // 10:
                total, episode_count = total - length, episode_count + 1
            x, y, length = 0, int(np.random.random() * GRID_SIDE), 0
    return total / episode_count


@compiled
def run_inventory(settings, seed, steps):
    demand, actor_rate, critic_rate, discount, trace_decay = settings
    np.random.seed(seed)
    logits, weights = np.zeros((CAPACITY + 1, MAX_ORDER + 1), F), np.zeros(MAX_ORDER + 1, F)
    values, trace, stock, total = np.zeros(CAPACITY + 1, F), np.zeros(CAPACITY + 1, F), 0, 0.0
    for t in range(steps):
        # One softmax serves both the draw and the update.
        largest, weight_sum = logits[stock, 0], F(0)
        for action in range(1, MAX_ORDER + 1):
            largest = max(largest, logits[stock, action])
        for action in range(MAX_ORDER + 1):
            weights[action] = np.exp(logits[stock, action] - largest)
            weight_sum += weights[action]
        order, uniform = 0, F(np.random.random()) * weight_sum
        while order < MAX_ORDER and uniform >= weights[order]:
            order, uniform = order + 1, uniform - weights[order]
        supply, customer_count = min(stock + order, CAPACITY), 0
        for _ in range(CUSTOMERS):
            customer_count += np.random.random() < demand
        sales = min(customer_count, supply)
        next_stock = supply - sales
        reward = F(sales - 0.4 * order - 0.5 * (order > 0) - 0.05 * next_stock)
        td_error = reward + discount * values[next_stock] - values[stock]
        for index in range(CAPACITY + 1):
            trace[index] = F(1) if index == stock else discount * trace_decay * trace[index]
            values[index] += critic_rate * td_error * trace[index]
        for action in range(MAX_ORDER + 1):
            score = F(action == order) - weights[action] / weight_sum
            logits[stock, action] += actor_rate * td_error * score
        stock = next_stock
        if t >= steps - steps // 10:
            total += reward
    return total / (steps // 10)


@inline
def observe_cart(state, inputs):
    for i in range(4):
        level = int((state[i] / CART_LIMITS[i] + F(1)) * F(CART_BINS / 2))
        inputs[i] = (F(min(max(level, 0), CART_BINS - 1)) + F(0.5)) * F(2 / CART_BINS) - F(1)


@inline
def reset_cart(state, inputs):
    for i in range(4):
        state[i] = 0.1 * np.random.random() - 0.05
    observe_cart(state, inputs)


@inline
def predict(parameters, inputs, hidden, values):
    for j in range(HIDDEN_UNITS):
        total = parameters[HIDDEN_BIAS + j]
        for i in range(4):
            total += inputs[i] * parameters[i * HIDDEN_UNITS + j]
        # This form of tanh is quicker than the C library's.
        hidden[j] = F(1) - F(2) / (np.exp(F(2) * total) + F(1))
    for action in range(2):
        total = parameters[OUTPUT_BIAS + action]
        for j in range(HIDDEN_UNITS):
            total += hidden[j] * parameters[OUTPUT + action * HIDDEN_UNITS + j]
        values[action] = total


@compiled
def run_cart_pole(settings, seed, steps, initial_parameters):
    force, learning_rate, discount, epsilon = settings
    np.random.seed(seed)
    parameters, size = initial_parameters.copy(), OUTPUT_BIAS + 2
    gradient, mean, square = np.zeros(size, F), np.zeros(size, F), np.zeros(size, F)
    state, inputs, next_inputs = np.zeros(4, F), np.zeros(4, F), np.zeros(4, F)
    hidden, next_hidden = np.zeros(HIDDEN_UNITS, F), np.zeros(HIDDEN_UNITS, F)
    values, next_values = np.zeros(2, F), np.zeros(2, F)
    length, total, episode_count, mean_decay, square_decay = 0, 0, 0, 1.0, 1.0
    reset_cart(state, inputs)
    for t in range(steps):
        # One forward pass serves both the action and the gradient.
        predict(parameters, inputs, hidden, values)
        action = choose_action(values, 2, epsilon)
        speed, spin, sine, cosine = state[1], state[3], np.sin(state[2]), np.cos(state[2])
        push = (force * F(2 * action - 1) + F(0.05) * spin * spin * sine) / F(1.1)
        torque = (F(9.8) * sine - cosine * push) / (F(2 / 3) - F(0.05 / 1.1) * cosine * cosine)
        state[0] += F(0.02) * speed
        state[1] += F(0.02) * (push - F(0.05 / 1.1) * torque * cosine)
        state[2] += F(0.02) * spin
        state[3] += F(0.02) * torque
        has_fallen = abs(state[0]) > 2.4 or abs(state[2]) > 0.21
        observe_cart(state, next_inputs)
        predict(parameters, next_inputs, next_hidden, next_values)
        next_value = F(0) if has_fallen else max(next_values[0], next_values[1])
        error, row = values[action] - F(1) - discount * next_value, OUTPUT + action * HIDDEN_UNITS
        gradient[OUTPUT:] = 0
        gradient[OUTPUT_BIAS + action] = error
        for j in range(HIDDEN_UNITS):
            gradient[row + j] = error * hidden[j]
            gradient[HIDDEN_BIAS + j] = error * parameters[row + j] * (F(1) - hidden[j] * hidden[j])
        for i in range(4):
            for j in range(HIDDEN_UNITS):
                gradient[i * HIDDEN_UNITS + j] = inputs[i] * gradient[HIDDEN_BIAS + j]
        mean_decay, square_decay = max(mean_decay * 0.9, 1e-30), max(square_decay * 0.999, 1e-30)
        rate, scale = learning_rate / F(1 - mean_decay), F(1 / (1 - square_decay))
        for i in range(size):
            mean[i] = F(0.9) * mean[i] + F(0.1) * gradient[i]
            square[i] = F(0.999) * square[i] + F(0.001) * gradient[i] * gradient[i]
            parameters[i] -= rate * mean[i] / (np.sqrt(square[i] * scale) + F(1e-8))
        inputs, next_inputs, length = next_inputs, inputs, length + 1
        if has_fallen:
            if t >= steps - steps // 10:
                total, episode_count = total + length, episode_count + 1
            reset_cart(state, inputs)
            length = 0
    return total / episode_count if episode_count else length


def bind_loop(env, learner):
    """The pair's loop, as a function of the seed and the number of steps."""
    settings = tuple(F(value) for owner in (env, learner) for value in vars(owner).values())
    if type(env).__name__ != "CartPole":
        loop = run_windy_grid if type(env).__name__ == "WindyGrid" else run_inventory
        return lambda seed, steps: loop(settings, seed, steps)
    layers, _ = learner.init(env.spec)
    arrays = layers["hidden"], layers["hidden_bias"], layers["output"].T, layers["output_bias"]
    parameters = np.concatenate([np.ravel(array) for array in arrays])
    return lambda seed, steps: run_cart_pole(settings, seed, steps, parameters)
