import mri


def test_the_mri_policy_beats_every_fixed_way_of_choosing(here):
    scores = mri.main(steps=12_000, actors=0, device="cpu", quiet=True)
    assert scores.pop("Double DQN") > max(scores.values()) + 1
    assert (here / "mri.png").stat().st_size > 10_000
