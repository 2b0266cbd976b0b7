"""Three environments and learners, written as a user would: plain JAX with random keys."""

import jax
import jax.numpy as jnp
import optax

import fmdp_jax as fm

GRID_SIDE, WIND = 12, (0, 0, 0, 1, 1, 1, 2, 2, 1, 1, 0, 0)
MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
CAPACITY, MAX_ORDER, CUSTOMERS = 20, 7, 6
CART_BINS, HIDDEN_UNITS = 32, 16


@fm.pytree
class WindyGrid:
    """Cross a grid against a wind. A move slips in a random direction with probability `slip`."""

    slip: float = 0.1
    spec = fm.Spec(("x", "y"), (GRID_SIDE, GRID_SIDE), 4)

    def reset(self, key):
        position = jnp.array([0, jax.random.randint(key, (), 0, GRID_SIDE)])
        return position, fm.TimeStep(position)

    def step(self, position, action, key):
        slip_key, move_key = jax.random.split(key)
        slips = jax.random.bernoulli(slip_key, self.slip)
        action = jnp.where(slips, jax.random.randint(move_key, (), 0, 4), action)
        wind = jnp.array([0, jnp.array(WIND)[position[0]]])
        position = jnp.clip(position + jnp.array(MOVES)[action] + wind, 0, GRID_SIDE - 1)
        at_goal = (position == jnp.array([GRID_SIDE - 2, GRID_SIDE // 2])).all()
        return position, fm.TimeStep(position, reward=-1.0, terminated=at_goal)


@fm.pytree
class TabularQ:
    learning_rate: float = 0.2
    discount: float = 0.99
    epsilon: float = 0.1

    def init(self, spec):
        return jnp.zeros((*spec.sizes, spec.actions))

    def act(self, q, situation, key):
        values = q[tuple(situation.observation)]
        return q, fm.epsilon_greedy(values, self.epsilon, jax.random.uniform(key))

    def update(self, q, step, key):
        next_value = jnp.where(step.terminated, 0, q[tuple(step.next_observation)].max())
        index = (*step.observation, step.action)
        td_error = step.reward + self.discount * next_value - q[index]
        return q.at[index].add(self.learning_rate * td_error)


@fm.pytree
class Inventory:
    """Order stock for customers who each buy with probability `demand`."""

    demand: float = 0.5
    spec = fm.Spec(("stock",), (CAPACITY + 1,), MAX_ORDER + 1)

    def reset(self, key):
        return jnp.int32(0), fm.TimeStep(jnp.zeros(1, int))

    def step(self, stock, order, key):
        stock = jnp.minimum(stock + order, CAPACITY)
        sales = jnp.minimum(jax.random.bernoulli(key, self.demand, (CUSTOMERS,)).sum(), stock)
        stock -= sales
        reward = 1.0 * sales - 0.4 * order - 0.5 * (order > 0) - 0.05 * stock
        return stock, fm.TimeStep(stock[None], reward)


@fm.pytree
class ActorCritic:
    """A softmax policy, and a critic with a dense eligibility trace."""

    actor_rate: float = 0.05
    critic_rate: float = 0.05
    discount: float = 0.9
    trace_decay: float = 0.7

    def init(self, spec):
        (size,) = spec.sizes
        logits = jnp.zeros((size, spec.actions))
        return {"logits": logits, "values": jnp.zeros(size), "trace": jnp.zeros(size)}

    def act(self, state, situation, key):
        return state, jax.random.categorical(key, state["logits"][situation.observation[0]])

    def update(self, state, step, key):
        index, logits, values = step.observation[0], state["logits"], state["values"]
        td_error = step.reward + self.discount * values[step.next_observation[0]] - values[index]
        trace = (self.discount * self.trace_decay * state["trace"]).at[index].set(1)
        score = jax.nn.one_hot(step.action, logits.shape[1]) - jax.nn.softmax(logits[index])
        return {
            "logits": logits.at[index].add(self.actor_rate * td_error * score),
            "values": values + self.critic_rate * td_error * trace,
            "trace": trace,
        }


@fm.pytree
class CartPole:
    """The pole of Barto, Sutton and Anderson (1983), observed in bins."""

    force: float = 10.0
    spec = fm.Spec(("x", "speed", "angle", "spin"), (CART_BINS,) * 4, 2)

    def reset(self, key):
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, fm.TimeStep(self.observe(state))

    def step(self, state, action, key):
        _, speed, angle, spin = state
        sine, cosine = jnp.sin(angle), jnp.cos(angle)
        push = (self.force * (2 * action - 1) + 0.05 * spin**2 * sine) / 1.1
        torque = (9.8 * sine - cosine * push) / (2 / 3 - 0.05 * cosine**2 / 1.1)
        state += 0.02 * jnp.array([speed, push - 0.05 * torque * cosine / 1.1, spin, torque])
        has_fallen = (abs(state[0]) > 2.4) | (abs(state[2]) > 0.21)
        return state, fm.TimeStep(self.observe(state), reward=1.0, terminated=has_fallen)

    def observe(self, state):
        scaled = (state / jnp.array([2.4, 3.0, 0.21, 3.0]) + 1) * (CART_BINS / 2)
        return jnp.clip(scaled.astype(int), 0, CART_BINS - 1)


@fm.pytree
class NetworkQ:
    """Q-learning with one hidden layer, trained by Adam on each transition."""

    learning_rate: float = 0.003
    discount: float = 0.95
    epsilon: float = 0.1

    def init(self, spec):
        hidden_key, output_key = jax.random.split(jax.random.key(0))
        parameters = {
            "hidden": 0.5 * jax.random.normal(hidden_key, (len(spec.sizes), HIDDEN_UNITS)),
            "hidden_bias": jnp.zeros(HIDDEN_UNITS),
            "output": 0.25 * jax.random.normal(output_key, (HIDDEN_UNITS, spec.actions)),
            "output_bias": jnp.zeros(spec.actions),
        }
        return parameters, optax.adam(self.learning_rate).init(parameters)

    def predict(self, parameters, observation):
        inputs = (observation + 0.5) * (2 / CART_BINS) - 1
        hidden = jnp.tanh(inputs @ parameters["hidden"] + parameters["hidden_bias"])
        return hidden @ parameters["output"] + parameters["output_bias"]

    def act(self, state, situation, key):
        values = self.predict(state[0], situation.observation)
        return state, fm.epsilon_greedy(values, self.epsilon, jax.random.uniform(key))

    def update(self, state, step, key):
        parameters, optimizer_state = state
        next_value = self.predict(parameters, step.next_observation).max()
        target = step.reward + self.discount * jnp.where(step.terminated, 0, next_value)

        def compute_loss(parameters):
            return 0.5 * (self.predict(parameters, step.observation)[step.action] - target) ** 2

        gradient = jax.grad(compute_loss)(parameters)
        updates, optimizer_state = optax.adam(self.learning_rate).update(gradient, optimizer_state)
        return optax.apply_updates(parameters, updates), optimizer_state


PAIRS = {
    "Q-table, windy grid": (WindyGrid(), TabularQ()),
    "actor-critic, inventory": (Inventory(), ActorCritic()),
    "MLP with Adam, cart-pole": (CartPole(), NetworkQ()),
}
