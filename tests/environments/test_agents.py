"""PettingZoo's teams and games."""

import threading

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.callbacks import ConvertCallback

import sb3_extra
from sb3_extra import A3C, DQN, REINFORCE, SDAC, Rainbow
from sb3_extra.envs import self_play
from sb3_extra.envs.layers import games, member_view
from sb3_extra.envs.translation import row
from sb3_extra.evaluation.playing import Player
from tests.envs import same_weights
from tests.saving.test_resume import crashed

pettingzoo = pytest.importorskip("pettingzoo")
SMALL = {"seed": 0, "policy_kwargs": {"net_arch": [8]}}
QUICK = SMALL | {"learning_starts": 16, "batch_size": 8, "buffer_size": 900}


class Shifts(pettingzoo.ParallelEnv):
    """Each agent is present from one time to another, sees the time and when it leaves, and is paid its action.

    "early" terminates, and the others are cut off. Only one action is legal at odd times.
    """

    metadata, render_mode = {"name": "shifts"}, None
    hours = {"early": (0, 2), "all_day": (0, 6), "late": (3, 5)}  # noqa: RUF012
    possible_agents = tuple(hours)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def _look(self, agents):
        self.agents = [agent for agent, (start, end) in self.hours.items() if start <= self.t < end]
        seen = [*dict.fromkeys([*agents, *self.agents])]
        infos = {agent: {"action_mask": np.int8([1 - self.t % 2, 1])} for agent in seen}
        return {agent: np.float32([self.t, self.hours[agent][1]]) for agent in seen}, infos

    def reset(self, seed=None, options=None):
        self.t = 0
        return self._look([])

    def step(self, actions):
        assert [*sorted(actions)] == sorted(self.agents) and (self.t % 2 == 0 or all(actions.values()))
        self.t += 1
        observations, infos = self._look(actions)
        ends = [{agent: agent not in self.agents and (agent == "early") == kind for agent in infos} for kind in (True, False)]
        return observations, {agent: float(actions.get(agent, 0)) for agent in infos}, *ends, infos


def test_agents_come_and_go_and_only_their_own_transitions_are_stored():
    model = DQN("MlpPolicy", Shifts(), **QUICK).learn(3 * 6 * 30)
    buffer = model.replay_buffer
    assert 3 * buffer.size() >= 30 * 10 - 12 and not model.adapter.agents
    batch = buffer.transitions(np.arange(3 * buffer.size()))
    before, after = batch.observations.numpy(), batch.next_observations.numpy()
    assert (after - before == [1, 0]).all() and batch.rewards.equal(batch.actions.float())
    assert np.array_equal(batch.dones.ravel(), (after == 2).all(1))
    assert {(t, end) for t, end in before} == {(t, end) for start, end in Shifts.hours.values() for t in range(start, end)}


@pytest.mark.parametrize("cls", [SDAC, REINFORCE, A3C])
def test_every_algorithm_trains_a_team(cls):
    model = cls("MlpPolicy", Shifts, **QUICK if cls is SDAC else SMALL).learn(90)
    assert {episode["l"] for episode in model.ep_info_buffer} == {6} and model._n_updates > 0


def test_a_teams_score_is_its_mean_return():
    class AlwaysOne:
        def predict(self, obs, *args, **kwargs):
            return np.ones(len(obs), int), None

    model = DQN("MlpPolicy", Shifts(), **QUICK).learn(6)
    player = Player(model, model.wrap_env(Shifts()))
    assert [(each.score, each.length) for each in player.play(4, 0, AlwaysOne())] == [(pytest.approx(10 / 3), 6)] * 4


class Roles(Shifts):
    """Two agents see the same, and are paid only if they choose differently."""

    hours = {"early": (0, 1), "all_day": (0, 1)}  # noqa: RUF012
    possible_agents = tuple(hours)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, dict.fromkeys(actions, float(len({*actions.values()}) == 2)), *rest


def test_agents_that_see_the_same_learn_different_roles(tmp_path):
    REINFORCE("MlpPolicy", Roles(), seed=0, action_masks=False).learn(3000).save(tmp_path / "model")
    model, obs = sb3_extra.load(tmp_path / "model", Roles()), np.float32([0, 1])
    assert {model.predict(obs, deterministic=True, agent=agent)[0] for agent in Roles.hours} == {0, 1}
    with pytest.raises(ValueError, match="agent="):
        model.predict(obs)


def test_different_spaces_are_named_with_a_way_round():
    class Uneven(Roles):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent == "early"))

    with pytest.raises(ValueError, match=r"'early' is Discrete\(3\).*'all_day'.*pad_action_space_v0"):
        DQN("MlpPolicy", Uneven())
    assert DQN("MlpPolicy", pytest.importorskip("supersuit").pad_action_space_v0(Uneven()), action_masks=False).learn(8)


def tic_tac_toe():
    return pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe").env()


def connect_four():
    return pytest.importorskip("pettingzoo.classic.connect_four.connect_four").env()


def first_free(obs):
    return int(obs["action_mask"].argmax())


@pytest.fixture
def quick_pool(monkeypatch):
    monkeypatch.setattr(self_play, "_FIRST_INTERVAL", 4)


def test_a_transition_runs_from_a_players_move_to_its_next(quick_pool):
    model, infos = DQN("MlpPolicy", tic_tac_toe, **QUICK), []
    model.learn(300, ConvertCallback(lambda seen, _: infos.extend(seen["infos"]) or True))
    batch = model.replay_buffer.transitions(np.arange(300))
    before, after = (obs["observation"].flatten(1, 2).sum(1) for obs in (batch.observations, batch.next_observations))
    gained, rewards = (after - before).numpy(), batch.rewards.ravel().numpy()
    assert {*(before[:, 1] - before[:, 0]).tolist()} == {0, 1}, "It plays both seats."
    assert (gained[:, 0] == 1).all() and (gained[batch.dones.ravel() == 0, 1] == 1).all()
    assert {*gained[rewards == 1, 1]} == {0} and {*gained[rewards == -1, 1]} == {1}
    scored = [info["episode"] for info in infos if "wins_vs_pool" in info.get("episode", {})]
    assert scored and all(each["wins_vs_pool"] - each["losses_vs_pool"] == each["r"] for each in scored)
    assert len(games(model.env)[0].pool.members) == 300 // 32


@pytest.mark.parametrize(("make", "shortest", "longest"), [(tic_tac_toe, 2, 4), (connect_four, 5, 14)])
def test_a_longer_game_has_longer_random_openings(make, shortest, longest):
    model = Rainbow("MlpPolicy", make, **QUICK | {"learning_starts": 999}).learn(300)
    pieces = [model.env.reset()["observation"].sum() for _ in range(100)]
    assert shortest < np.mean(pieces) < longest and min(pieces) <= 1
    assert model.gamma == 0.95, "No win takes more than about 20 moves."


def test_a_policy_is_never_judged_against_itself(quick_pool):
    model = REINFORCE("MlpPolicy", tic_tac_toe, **SMALL).learn(30)
    kinds = {tuple(each.info) for each in Player(model, member_view(model.env)).play(20, 0)}
    assert kinds == {tuple(f"{name}_vs_{kind}" for name in ("wins", "draws", "losses")) for kind in ("pool", "random")}


def test_an_earlier_self_plays_by_its_own_weights(quick_pool):
    model = DQN("MlpPolicy", tic_tac_toe, **QUICK, learning_rate=0.1).learn(60)
    game, obs = games(model.env)[0], model.replay_buffer.transitions(np.arange(60)).observations
    obs = {key: part.numpy() for key, part in obs.items()}
    moves = []
    for weights in (game.pool.members[0], game.pool.members[-1]):
        moves.append([game.self_player.move(weights, row(obs, index), None, None)[0] for index in range(60)])
        model.policy.load_state_dict(dict(zip(model.policy.state_dict(), weights, strict=True)))
        assert moves[-1] == model.predict(obs, deterministic=True)[0].tolist()
    assert moves[0] != moves[1]


@pytest.mark.parametrize("cls", [DQN, A3C])
@pytest.mark.parametrize("is_model", [False, True])
def test_a_fixed_opponent_takes_the_place_of_self_play(cls, is_model):
    opponent = DQN("MlpPolicy", tic_tac_toe, **QUICK) if is_model else first_free
    model = cls("MlpPolicy", tic_tac_toe, opponent=opponent, **SMALL).learn(40)
    assert model.ep_info_buffer and all("wins_vs_opponent" in episode for episode in model.ep_info_buffer)


def test_a3c_plays_itself_and_is_judged_against_its_pool(quick_pool):
    model = A3C("MlpPolicy", tic_tac_toe, n_workers=1, **SMALL).learn(160)
    assert {"wins_vs_pool" in episode for episode in model.ep_info_buffer} == {True, False}
    assert any("wins_vs_pool" in each.info for each in Player(model, model.wrap_env(tic_tac_toe)).play(20, 0))


@pytest.mark.parametrize("make", [tic_tac_toe, Roles])
def test_a_zip_takes_an_opponent_again(make, tmp_path):
    opponent = first_free if make is tic_tac_toe else lambda obs: 1
    DQN("MlpPolicy", make, opponent=opponent, **QUICK).save(tmp_path / "model")
    model = sb3_extra.load(tmp_path / "model", make, opponent=opponent).learn(20)
    assert model.ep_info_buffer and all("wins_vs_opponent" in episode for episode in model.ep_info_buffer)
    assert any("wins_vs_opponent" in each.info for each in Player(model, model.wrap_env(make)).play(20, 0))


def test_an_opponent_needs_a_game():
    with pytest.raises(ValueError, match="PettingZoo"):
        DQN("MlpPolicy", "CartPole-v1", opponent=first_free)


@pytest.mark.filterwarnings("error:New episodes start")
@pytest.mark.parametrize("make", [tic_tac_toe, connect_four, Shifts])
def test_a_run_resumes_exactly(make, quick_pool, tmp_path):
    resumed = sb3_extra.resume(crashed(Rainbow("MlpPolicy", make(), **QUICK), tmp_path), make())
    assert same_weights(resumed, Rainbow("MlpPolicy", make(), **QUICK).learn(200))


def test_a_resumed_run_needs_its_opponent_again(tmp_path):
    opponent = DQN("MlpPolicy", tic_tac_toe, **QUICK)
    folder = crashed(DQN("MlpPolicy", tic_tac_toe, opponent=opponent, **QUICK), tmp_path)
    with pytest.raises(ValueError, match="needs that `opponent=`"):
        sb3_extra.resume(folder, tic_tac_toe)
    assert all("wins_vs_opponent" in episode for episode in sb3_extra.resume(folder, opponent=opponent).ep_info_buffer)


@pytest.mark.filterwarnings("ignore:New episodes start")
def test_the_pool_outlasts_a_game_that_cannot_be_saved(quick_pool, tmp_path):
    def make():
        game = connect_four()
        game.unwrapped.handle = threading.Lock()
        return game

    resumed = sb3_extra.resume(crashed(DQN("MlpPolicy", make, **QUICK), tmp_path), make)
    assert games(resumed.env)[0].pool.n_steps == 200


@pytest.mark.parametrize("env", [None, tic_tac_toe])
def test_a3c_resumes_with_its_pool(env, quick_pool, tmp_path):
    model = A3C("MlpPolicy", tic_tac_toe, n_workers=1, **SMALL)
    resumed = sb3_extra.resume(crashed(model, tmp_path, steps=400, at=300), env)
    assert games(resumed.env)[0].pool.n_steps >= 400


@pytest.mark.filterwarnings("error:New episodes start")
def test_a_team_that_draws_with_pygame_resumes_exactly(tmp_path):
    pygame = pytest.importorskip("pygame")

    def make():
        team = Shifts()
        team.canvas = pygame.Surface((4, 4))
        return team

    resumed = sb3_extra.resume(crashed(Rainbow("MlpPolicy", make(), **QUICK), tmp_path), make())
    assert same_weights(resumed, Rainbow("MlpPolicy", make(), **QUICK).learn(200))


def test_a_team_is_filmed_as_one_picture():
    class Drawn(Shifts):
        render_mode = "rgb_array"

        def render(self):
            return np.full((4, 6, 3), self.t, np.uint8)

    model = DQN("MlpPolicy", Drawn(), **QUICK).learn(3)
    assert np.array_equal(model.env.get_images()[0], np.full((4, 6, 3), model.num_timesteps // 3))
