"""The default planner on the 12 MDP domains of IPPC 2011 and 2014, as a Markdown table."""

import time

import fmdp_jax as fm
from experiments.common import options

OLDER = "SysAdmin GameOfLife Navigation CrossingTraffic Elevators SkillTeaching CooperativeRecon"
NEWER = "Traffic AcademicAdvising Tamarisk Wildfire TriangleTireworld"
DOMAINS = [f"{name}_MDP_ippc2011" for name in OLDER.split()] + [
    f"{name}_MDP_ippc2014" for name in NEWER.split()
]
INSTANCES = (1, 5, 10)


def row(domain, instance, episodes):
    model, began = fm.rddl_instance(domain, instance), time.perf_counter()
    found = fm.plan(model)
    seconds = time.perf_counter() - began
    policies = fm.Blind.always(model.spec, 0), fm.Blind.uniform(model.spec), found.policy
    idle, uniform, ours = (fm.simulate(model, policy, episodes) for policy in policies)
    known = (
        ""
        if found.upper_bound is None
        else f"{'≤ ' * (found.value is None)}{found.upper_bound:.1f}"
    )
    cells = (
        f"{domain.split('_')[0]} {instance}",
        f"{idle.mean:.1f}",
        f"{uniform.mean:.1f}",
        f"{ours.mean:.1f} ± {ours.standard_error:.1f}",
        found.method,
        f"{seconds:.0f}",
        known,
    )
    return f"| {' | '.join(cells)} |"


def main(arguments=None):
    given = options(__doc__, arguments, seeds=1000)
    jobs = [(domain, instance) for domain in DOMAINS for instance in INSTANCES]
    jobs += [(DOMAINS[0], 3), (DOMAINS[1], 4)]
    lines = ["| Instance | No-op | Random | Ours | Method | Seconds | Optimum |", "|---" * 7 + "|"]
    for job in jobs[: 1 if given.quick else None]:
        lines.append(row(*job, given.seeds))
        print(lines[-1], flush=True)
    (given.out / "competition.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return lines


if __name__ == "__main__":
    main()
