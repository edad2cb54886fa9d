"""Where the prefix cache keeps recurrent states, in simulation. A page has 4 tokens."""

import pytest

from sampler.api import GroupRequest, ScoreRequest
from tests.scheduling.simulation import Simulation, check_record
from tests.scheduling.test_scheduler import RECURRENT, next_turn

PROMPT = [index % 5 for index in range(42)]


def simulate(pages=200, **options):
    return Simulation(pages, 16, 400, recurrent=RECURRENT, **options)


def request(prompt=PROMPT, **fields):
    return GroupRequest(prompt=prompt, **{"seed": 0, "max_new_tokens": 5, "routes": True} | fields)


def run(simulation, *requests):
    """The completions, and how many rows they took."""
    before, job = simulation.scheduler.totals.computed_tokens, simulation.submit(*requests)
    simulation.drain()
    for completion in simulation.done[job]:
        check_record(requests[completion.request_index], completion)
    return simulation.done[job], simulation.scheduler.totals.computed_tokens - before


def test_a_group_forks_its_prompts_state_and_a_repeat_finds_it_cached():
    simulation = simulate()
    assert run(simulation, request(n=8))[1] == 42 + 8 * 4
    assert run(simulation, request(n=8))[1] == 2 + 8 * 4


def test_samples_that_come_as_separate_requests_share_their_prompt():
    assert run(simulate(), *(request(seed=seed) for seed in range(8)))[1] == 42 + 8 * 4


def test_scores_of_one_prompt_share_it():
    scores = [ScoreRequest(tokens=PROMPT + [token] * 9, start=42) for token in range(4)]
    assert run(simulate(), *scores)[1] == 40 + 4 * 10


def test_a_system_prompt_gets_a_state_once_two_prompts_have_parted_there():
    completions, _ = run(simulate(), *(request(PROMPT + [token] * 9) for token in range(5)))
    assert sorted(completion.cached_tokens for completion in completions) == [0, 0, 40, 40, 40]


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("stops", [[], [1], [2], [3]])
def test_no_turn_of_an_episode_repeats_a_token(drafts, stops):
    simulation = simulate(drafts=drafts)
    turn = request(max_new_tokens=7, stop_token_ids=frozenset(stops))
    [completion], _ = run(simulation, turn)
    for given in range(1, 7):
        turn = next_turn(turn, completion, [4] * given)
        [completion], _ = run(simulation, turn)
        assert completion.cached_tokens == len(turn.prompt) - given - 1


def test_states_and_kv_draw_on_one_budget():
    most = {}
    for length in 2, 100:
        simulation = simulate(pages=60)
        simulation.submit(*(request([seed] * length, max_new_tokens=2) for seed in range(40)))
        simulation.step()
        most[length] = len(simulation.scheduler.running)
    assert most == {2: 16, 100: 2}
    simulation = simulate(pages=60)
    for _ in range(2):  # The second time it starts from a cached state, and so holds two.
        [longest], _ = run(simulation, request([1] * 239, max_new_tokens=2))
        assert longest.finish_reason == "length"
