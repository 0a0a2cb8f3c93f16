from rl_metrics_plugin.cli.main import app

app(prog_name="rl-metrics")
