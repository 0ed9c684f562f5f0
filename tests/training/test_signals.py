import signal
import types

from hidc_tce_jax.training.signals import agree_to_stop


def test_a_signal_during_the_exchange_stops_no_process_until_all_know_of_it():
    signals = []

    def gather(mine):
        signals.append(signal.SIGTERM)
        return [[], mine]

    job = types.SimpleNamespace(gather=gather)
    assert not agree_to_stop(job, signals)
    assert agree_to_stop(job, signals)
