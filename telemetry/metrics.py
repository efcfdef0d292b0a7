"""A health report as Prometheus metrics. A figure that is unknown is left out, never shown as zero."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_Sample = tuple[str, dict[str, str], float | None]

_SILENCE_S = 5.0

DESCRIPTIONS = {
    "taktd_status": "1 for the daemon's present status.",
    "taktd_uptime_seconds": "Since the daemon started.",
    "taktd_waiting_requests": "Requests in the queue.",
    "taktd_resident_bytes": "The daemon's resident memory.",
    "taktd_clients": "Connections that use the models.",
    "taktd_insecure": "1 for an address that other machines reach without authentication.",
    "taktd_refusals_total": "Clients that were turned away or cut off.",
    "taktd_reloads_total": "Reloads, by their result.",
    "taktd_recording": "1 while the flight recorder can write.",
    "taktd_recorder_requests_total": "Requests that were recorded, and that were missed.",
    "taktd_model_info": "What each model runs on.",
    "taktd_chunks_total": "Requests answered.",
    "taktd_errors_total": "Requests refused, dropped or failed.",
    "taktd_deadline_misses_total": "Answers that came after the robot's actions or time-out had run out.",
    "taktd_engine_seconds": "Percentiles of the engine's time over the last 1,000 requests.",
    "taktd_model_joules_total": "Energy above idle.",
    "taktd_robot_requests_per_second": "Over the robot's last 20 requests.",
    "taktd_robot_margin_seconds": "The least that was left of its queued actions, over its last 20 answers.",
    "taktd_robot_starved_ticks_total": "Ticks on which its queue had run dry.",
    "taktd_power_watts": "The widest figure that the machine has.",
    "taktd_domain_watts": "Each sensor by itself. They overlap, so never add them.",
    "taktd_metered_joules_total": "All metered energy.",
    "taktd_energy_joules_total": "The same as idle and active, once the idle power is known.",
    "taktd_temperature_celsius": "Each thermal zone and GPU.",
    "taktd_clock_hertz": "Clocks and their limits.",
    "taktd_throttled": "1 while anything lowers the clocks.",
}


class HealthCollector(Collector):
    """A Prometheus collector that takes a new health report at each scrape."""

    def __init__(self, report: Callable[[], dict[str, Any]]) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Any] = {}
        for name, labels, value in _samples(self._report()):
            if value is not None:
                if name not in families:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    families[name] = kind(name, DESCRIPTIONS[name], labels=list(labels))
                families[name].add_metric(list(labels.values()), value)
        return iter(families.values())


@contextmanager
def serving_metrics(host: str, port: int, report: Callable[[], dict[str, Any]]) -> Iterator[int]:
    """Yields the port. Raises OSError if it cannot be had."""
    registry = CollectorRegistry()
    registry.register(HealthCollector(report))
    server, _ = start_http_server(port, host, registry)
    # Or each connection that never speaks would keep a thread and a descriptor for ever.
    handler: Any = server.RequestHandlerClass
    server.RequestHandlerClass = type("Handler", (handler,), {"timeout": _SILENCE_S})
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


def _samples(report: dict[str, Any]) -> Iterator[_Sample]:
    for status in ("starting", "ok", "degraded"):
        yield "taktd_status", {"status": status}, float(report["status"] == status)
    yield "taktd_uptime_seconds", {}, report["uptime_s"]
    yield "taktd_waiting_requests", {}, report["waiting"]
    yield "taktd_resident_bytes", {}, report["memory"]["resident_bytes"]
    yield from _service_samples(report)
    for model in report["models"]:
        yield from _model_samples(model)
    for robot in report["robots"]:
        name = {"robot": robot["name"]}
        yield "taktd_robot_requests_per_second", name, robot["requests_per_s"]
        yield "taktd_robot_margin_seconds", name, _seconds(robot["margin_ms"])
        yield "taktd_robot_starved_ticks_total", name, robot["starved_ticks"]
    yield from _energy_samples(report["energy"])


def _service_samples(report: dict[str, Any]) -> Iterator[_Sample]:
    for listener in report["listeners"]:
        address = {"endpoint": listener["endpoint"]}
        yield "taktd_clients", address, listener["clients"]
        yield "taktd_insecure", address, float(listener["access"] == "insecure")
        for reason, count in listener["refusals"].items():
            yield "taktd_refusals_total", address | {"reason": reason}, count
    for result in ("succeeded", "failed"):
        yield "taktd_reloads_total", {"result": result}, report["reload"][result]
    if recorder := report["recorder"]:
        yield "taktd_recording", {}, float(recorder["recording"])
        for fate in ("recorded", "missed"):
            yield "taktd_recorder_requests_total", {"fate": fate}, recorder[fate]


def _model_samples(model: dict[str, Any]) -> Iterator[_Sample]:
    name = {"model": model["name"]}
    yield (
        "taktd_model_info",
        name | {key: str(model[key]) for key in ("backend", "precision", "emulated", "fingerprint")},
        1,
    )
    yield "taktd_chunks_total", name, model["answered"]
    for code, count in model["errors"].items():
        yield "taktd_errors_total", name | {"code": code}, count
    for reason in ("engine", "queue"):
        yield "taktd_deadline_misses_total", name | {"reason": reason}, model["deadline_misses"].get(reason, 0)
    for rank, quantile in (("p50", "0.5"), ("p99", "0.99")):
        yield "taktd_engine_seconds", name | {"quantile": quantile}, _seconds(model["engine_ms"][rank])
    yield "taktd_model_joules_total", name | _provenance(model["energy"]), model["energy"]["active_j"]


def _energy_samples(energy: dict[str, Any]) -> Iterator[_Sample]:
    if widest := energy["bridged"] or energy["measured"]:
        yield "taktd_power_watts", _provenance(widest), widest["watts"]
    for domain in energy["domains"]:
        yield "taktd_domain_watts", {"domain": domain["name"]} | _provenance(domain), domain["watts"]
    for ledger in energy["ledgers"][:1]:
        yield "taktd_metered_joules_total", _provenance(ledger), ledger["measured_j"]
        for kind in ("idle", "active") if ledger["idle_w"] is not None else ():
            yield "taktd_energy_joules_total", {"kind": kind} | _provenance(ledger), ledger[f"{kind}_j"]
    conditions = energy["conditions"]
    for name, celsius in conditions["temperatures_c"].items():
        yield "taktd_temperature_celsius", {"sensor": name}, celsius
    for name, mhz in conditions["clocks_mhz"].items():
        yield "taktd_clock_hertz", {"clock": name}, 1e6 * mhz
    yield "taktd_throttled", {}, None if conditions["throttling"] is None else float(bool(conditions["throttling"]))


def _provenance(figure: dict[str, Any]) -> dict[str, str]:
    return {key: str(figure[key]) for key in ("boundary", "origin")}


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1e3
