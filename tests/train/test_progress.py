from vaultgemma.privacy.report import Report
from vaultgemma.train.progress import Progress

GUARANTEE = Report(epsilon=0.5001, planned_epsilon=2, private=True)


def test_the_bar_shows_step_epsilon_speed_and_time_left_with_its_checkpoints(monkeypatch, capsys):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    with Progress(range(10, 72), budget=100, every=12) as progress:
        progress.stepped(4000, 60.0)  # Compiles, so it does not count.
        progress.stepped(4000, 2.0)
        progress.released(GUARANTEE, None, 3.0)
    assert "step 12/100  ε 2.000 (0.501 spent)  2,000 tokens/s  0:02:15 left" in capsys.readouterr().err
