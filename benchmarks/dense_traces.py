"""SARSA(λ) as it is usually written in JAX: a dense trace, under `vmap` and `scan`."""

import jax
import jax.numpy as jnp


def sarsa(reset, step, rows, actions, steps, alpha=0.6, gamma=0.99, trace_decay=0.8):
    """`reset(key)` and `step(key, state, action)` give the active rows; `step` resets by itself."""

    def choose(key, q):
        return jnp.argmax(jnp.where(q == q.max(), jax.random.uniform(key, q.shape), -1))

    def one(carry, key):
        table, trace, state, active, action = carry
        for_step, for_action = jax.random.split(key)
        following, state, reward, done = step(for_step, state, action)
        ahead = table[following].sum(axis=0)
        chosen = choose(for_action, ahead)
        error = reward + gamma * (1 - done) * ahead[chosen] - table[active, action].sum()
        trace = (gamma * trace_decay * trace).at[active, action].set(1)
        table += alpha / len(active) * error * trace
        return (table, trace * (1 - done), state, following, chosen), done

    def run(seed):
        first, rest = jax.random.split(jax.random.key(seed))
        active, state = reset(first)
        zeros = jnp.zeros((rows, actions))
        carry = zeros, zeros, state, active, jnp.int32(0)
        return jax.lax.scan(one, carry, jax.random.split(rest, steps))[1].sum()

    return jax.jit(jax.vmap(run))


def on_table(model, steps):
    """gymnax has no Taxi, so this steps through Gymnasium's table, which is deterministic."""
    successors, rewards, ends = map(jnp.asarray, (model.successors, model.rewards, model.ends))
    starts, (states,), actions = jnp.flatnonzero(model.start), model.spec.sizes, model.spec.actions

    def reset(key):
        state = jax.random.choice(key, starts)
        return state[None], (state, 0)

    def step(key, state, action):
        edge = state[0] * actions + action
        done = ends[edge] | (state[1] + 1 >= model.time_limit)
        following = jnp.where(done, reset(key)[1][0], successors[edge])
        return following[None], (following, jnp.where(done, 0, state[1] + 1)), rewards[edge], done

    return sarsa(reset, step, states, actions, steps)


def on_gymnax(tiled, steps):
    env, params, spec = tiled.source.env, tiled.source.params, tiled.spec
    offsets = jnp.arange(len(spec.sizes)) * spec.sizes[0]

    def reset(key):
        observation, state = env.reset(key, params)
        return tiled.encode(observation) + offsets, state

    def step(key, state, action):
        observation, state, reward, done, _ = env.step(key, state, action, params)
        return tiled.encode(observation) + offsets, state, reward, done

    return sarsa(reset, step, sum(spec.sizes), spec.actions, steps)
